"""Pictures of a schedule, in Graphviz's DOT language."""

from __future__ import annotations

import json
from typing import Any

from tilewright.files import write_atomically
from tilewright.runtime.device import import_extra
from tvm.te.schedule import Schedule, Split, Stage
from tvm.te.tensor import ComputeOp, Tensor
from tvm.tir.expr import IterVar

_KINDS = {
    IterVar.CommReduce: "reduction",
    IterVar.Unrolled: "unrolled",
    IterVar.Vectorized: "vectorized",
    IterVar.Parallelized: "parallel",
    IterVar.Tensorized: "tensorized",
}


class _Picture:
    def __init__(self, title: str) -> None:
        self._lines = [f"digraph {_quoted(title)} {{"]
        self._names: dict[object, str] = {}

    def _name(self, thing: object) -> str:
        return self._names.setdefault(thing, f"n{len(self._names)}")

    def node(self, thing: object, label: str, shape: str = "box") -> None:
        self._lines.append(f"  {self._name(thing)} [label={_quoted(label)}, shape={shape}]")

    def edge(self, start: object, end: object, label: str = "") -> None:
        self._lines.append(f"  {self._name(start)} -> {self._name(end)} [label={_quoted(label)}]")

    def text(self) -> str:
        return "\n".join([*self._lines, "}\n"])


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _heading(stage: Stage) -> str:
    return f"{stage.op.name} ({stage.scope})" if stage.scope else stage.op.name


def _kind(stage: Stage, axis: IterVar) -> int:
    marks = stage.iter_var_attrs.get(axis)
    return marks.iter_type if marks and marks.iter_type else axis.iter_type


def _thread(stage: Stage, axis: IterVar) -> str | None:
    marks = stage.iter_var_attrs.get(axis)
    return marks.bind_thread.thread_tag if marks and marks.bind_thread is not None else None


def _range(axis: IterVar) -> str:
    return f"range({axis.dom.min}, {axis.dom.min + axis.dom.extent})"


def _loop(stage: Stage, axis: IterVar) -> str:
    return f"{axis.var.name} in {_range(axis)} {_thread(stage, axis) or _KINDS.get(_kind(stage, axis), '')}".strip()


def _outputs(stage: Stage) -> list[Tensor]:
    return [stage.origin_op.output(number) for number in range(stage.origin_op.num_outputs)]


def dump_graph(dot_string: str, show_svg: bool = True, dot_file_path: str = "", output_dot_string: bool = False) -> Any:
    """`show_svg` is for a notebook."""
    if dot_file_path:
        write_atomically(dot_file_path, dot_string.encode())
    if show_svg:
        import_extra("IPython.display", "viz").display(import_extra("graphviz", "viz").Source(dot_string))
    return dot_string if output_dot_string else None


def viz_dataflow_graph(
    sch: Schedule, show_svg: bool = False, dot_file_path: str = "", output_dot_string: bool = False
) -> Any:
    """The stages, and the tensors that pass between them."""
    picture = _Picture("Dataflow Graph")
    for stage in sch.stages:
        picture.node(stage, _heading(stage))
        for tensor in stage.op.input_tensors:
            picture.edge(tensor, stage)
        for tensor in _outputs(stage):
            picture.node(tensor, f"{tensor.dtype}{tensor.shape}", "ellipse")
            picture.edge(stage, tensor)
    return dump_graph(picture.text(), show_svg, dot_file_path, output_dot_string)


def viz_schedule_tree(
    sch: Schedule, show_svg: bool = False, dot_file_path: str = "", output_dot_string: bool = False
) -> Any:
    """Each stage with its loops, under the loop at which it is computed."""
    picture = _Picture("Schedule Tree")
    picture.node(sch, "ROOT", "ellipse")
    for stage in sch.stages:
        loops = ["inlined"] if stage.native.inlined else [_loop(stage, axis) for axis in stage.leaf_iter_vars]
        body = map(str, stage.op.body) if isinstance(stage.op, ComputeOp) else ()
        picture.node(stage, "\n".join([_heading(stage), *loops, *body]))
        if stage.attach_stage:
            picture.edge(stage.attach_stage, stage, stage.attach_ivar.var.name)
        else:
            picture.edge(sch, stage)
    return dump_graph(picture.text(), show_svg, dot_file_path, output_dot_string)


def viz_itervar_relationship_graph(
    sch: Schedule, show_svg: bool = False, dot_file_path: str = "", output_dot_string: bool = False
) -> Any:
    """How splits and fusions make each stage's loops of its axes."""
    picture = _Picture("IterVar Relationship Graph")
    for stage in sch.stages:
        for axis in stage.all_iter_vars:
            picture.node(axis.native, f"{stage.op.name}: {_loop(stage, axis)}")
        for relation in stage.relations:
            picture.node(relation, type(relation).__name__, "ellipse")
            for parent in relation.native.parents:
                picture.edge(parent, relation)
            for child in relation.native.children:
                picture.edge(relation, child)
    return dump_graph(picture.text(), show_svg, dot_file_path, output_dot_string)


def dump_json(sch: Schedule, need_range: bool) -> str:
    """A stage is referred to as [its number], and one of its axes or tensors as [that number, its own]."""
    stages = sch.stages
    paths: dict[object, list[int]] = {}
    for number, stage in enumerate(stages):
        for things in ([axis.native for axis in stage.all_iter_vars], _outputs(stage)):
            paths.update((thing, [number, own]) for own, thing in enumerate(things))

    def axis_entry(stage: Stage, axis: IterVar) -> dict[str, Any]:
        marks, leaves = stage.iter_var_attrs.get(axis), {x.native: n for n, x in enumerate(stage.leaf_iter_vars)}
        intrinsic: Any = marks and marks.tensor_intrin
        properties = {"thread": _thread(stage, axis), "intrin": intrinsic and intrinsic.name}
        return {
            "type": "IterVar",
            "index": leaves.get(axis.native, -1),
            "name": axis.var.name,
            "itervar_type": _kind(stage, axis),
            "properties": {**properties, "range": _range(axis) if need_range else None},
        }

    def relation_entry(relation: Any) -> dict[str, Any]:
        parts = ("parent", "outer", "inner") if isinstance(relation, Split) else ("outer", "inner", "fused")
        known = [part for part in parts if relation.native.parents or part == "fused"]
        return {"type": f"{type(relation).__name__}_Relation"} | {x: paths[getattr(relation, x).native] for x in known}

    def stage_entry(number: int, stage: Stage) -> dict[str, Any]:
        tensor = {"type": "Tensor", "source": [number]}
        return {
            "type": "Stage",
            "name": stage.op.name,
            "attaching_to": paths.get(stage.attach_ivar.native) if stage.attach_stage else None,
            "compute": str(stage.op.body) if isinstance(stage.op, ComputeOp) else None,
            "properties": {"scope": stage.scope},
            "all_itervars": [axis_entry(stage, axis) for axis in stage.all_iter_vars],
            "relations": list(map(relation_entry, stage.relations)),
            "input_tensors": [paths[each] for each in stage.op.input_tensors],
            "output_tensors": [
                {**tensor, "value_index": x.value_index, "shape": str(x.shape), "data_type": x.dtype}
                for x in _outputs(stage)
            ],
        }

    return json.dumps({"type": "Schedule", "stages": [stage_entry(*each) for each in enumerate(stages)]})
