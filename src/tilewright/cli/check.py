"""Compares a compiled model with ONNX's reference evaluator, and finds the node at which they part."""

from __future__ import annotations

import bisect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.ops import op_loop

import tilewright as tw
from tilewright.dtype import as_dtype
from tilewright.frontends.onnx.order import needed_nodes, node_name, outer_names

# Parts of a tensor's largest magnitude. Both sides round, each in its own order, through all the layers.
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}


@dataclass(frozen=True)
class Difference:
    value: str
    error: float
    """The largest gap, as a part of the largest magnitude. It is infinite where there must be none."""
    detail: str


@dataclass(frozen=True)
class Verdict:
    error: float
    tolerance: float


class Loop(op_loop.Loop):
    """The reference's own takes no turn if it is given no condition."""

    op_domain = ""

    def _run(self, count: Any, condition: Any = None, *state: Any, **context: Any) -> Any:  # type: ignore[override]
        return super()._run(count, np.array(True) if condition is None else condition, *state, **context)


def check_model(
    path: Path,
    model: tw.Model,
    inputs: Mapping[str, np.ndarray],
    outputs: Mapping[str, Any],
    recompile: Callable[[onnx.ModelProto], tw.Model],
    precision: str | None,
    tolerance: float | None,
) -> Verdict:
    """Raises an `Error` that names a node, unless the `outputs` of `model` agree with the reference."""
    proto, reference = _evaluate(path, {spec.name: _typed(inputs[spec.name], spec) for spec in model.inputs})
    if tolerance is None:
        computed = [reference[name] for node in proto.graph.node for name in node.output if name]
        types = {precision, *(x.dtype.name for x in computed if isinstance(x, np.ndarray | np.generic))}
        tolerance = max((limit for name, limit in TOLERANCES.items() if name in types), default=0.0)
    worst = _worst(outputs, reference)
    if worst.error <= tolerance:
        return Verdict(worst.error, tolerance)
    nodes, names = list(proto.graph.node), list(outputs)
    found = {len(nodes): (worst, model)}

    def differs(count: int) -> bool:
        """The model is cut short, not opened up, so that the nodes before the cut are fused as they were."""
        del proto.graph.output[:]
        proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, _crossing(nodes, count, names)))
        part = recompile(proto)
        results = {spec.name: y for spec, y in zip(part.outputs, part.run(inputs), strict=True)}
        found[count] = _worst(results, reference), part
        return found[count][0].error > tolerance

    count = bisect.bisect_left(range(len(nodes)), True, min(1, len(nodes)), key=differs)
    raise tw.Error(_complaint(nodes[count - 1] if nodes else None, *found[count], tolerance))


def _typed(array: np.ndarray, spec: tw.TensorSpec) -> np.ndarray:
    return array.astype(as_dtype(spec.dtype).numpy, copy=False)


def _evaluate(path: Path, inputs: dict[str, np.ndarray]) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """The model with its needed nodes in order, and all its values by name."""
    try:
        proto = onnx.load(path, format="protobuf")
        ordered = onnx.GraphProto(node=needed_nodes(proto.graph))
        del proto.graph.node[:]
        proto.graph.node.extend(ordered.node)
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            values: Any = ReferenceEvaluator(proto, new_ops=[Loop]).run(None, inputs, intermediate=True)
    except Exception as error:  # it raises whatever NumPy does
        reason = str(error).partition("\n")[0][:200] or type(error).__name__
        raise tw.Error(f"can't check {path}: ONNX's reference evaluator can't run it ({reason}).") from None
    return proto, values


def _crossing(nodes: Sequence[onnx.NodeProto], count: int, outputs: Sequence[str]) -> list[str]:
    """What the first `count` nodes compute for the others, and for the model's outputs."""
    wanted = {*outputs, *(name for node in nodes[count:] for name in (*node.input, *outer_names(node)))}
    return [name for node in nodes[:count] for name in node.output if name and name in wanted]


def _worst(ours: Mapping[str, Any], reference: Mapping[str, Any]) -> Difference:
    found = [Difference(name, *gap) for name, value in ours.items() for gap in _gaps(value, reference[name])]
    return max(found, key=lambda difference: difference.error, default=Difference("", 0.0, ""))


def _gaps(ours: Any, theirs: Any) -> Iterator[tuple[float, str]]:
    """One for each tensor in a value, which may be a sequence or an absent optional."""
    if isinstance(ours, np.ndarray):
        yield _gap(ours, np.asarray(theirs))
    elif ours is not None and len(ours) != len(theirs):
        yield np.inf, f"has {len(ours)} tensors, where the reference has {len(theirs)}"
    elif ours is not None:
        yield from (gap for pair in zip(ours, theirs, strict=True) for gap in _gaps(*pair))


def _gap(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, str]:
    if ours.shape != theirs.shape:
        return np.inf, f"has the shape {ours.shape}, where the reference has {theirs.shape}"
    if ours.size == 0:
        return 0.0, ""
    if "float" in ours.dtype.name:
        a, b = ours.astype(np.float64), theirs.astype(np.float64)
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        with np.errstate(all="ignore"):
            gaps = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b) / scale)
        gaps = np.where(np.isnan(gaps), np.inf, gaps)
    else:
        gaps = np.where(ours == theirs, 0, np.inf)
    at = tuple(map(int, np.unravel_index(gaps.argmax(), gaps.shape)))
    return float(gaps[at]), f"is {ours[at]!s} at {list(at)}, where the reference has {theirs[at]!s}"


def _complaint(node: onnx.NodeProto | None, difference: Difference, model: tw.Model, tolerance: float) -> str:
    lines = ["the model differs from ONNX's reference evaluator."]
    if node is not None:
        lines.append(f"The first node that differs is {node_name(node)!r} ({node.op_type}).")
        steps = [step for step in model._plan.steps if node_name(node) in step.nodes]
        if others := [name for step in steps for name in step.nodes if name != node_name(node)]:
            lines.append(f"It is computed in one kernel with {', '.join(map(repr, dict.fromkeys(others)))}.")
    lines.append(f"After it, {difference.value!r} {difference.detail}.")
    if np.isfinite(difference.error):
        lines.append(f"That is {difference.error:.1e} of its largest magnitude, and --tolerance is {tolerance:.0e}.")
    return "\n".join(lines)
