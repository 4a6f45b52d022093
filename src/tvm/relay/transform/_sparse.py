"""Passes for weights that are stored in another form: transposed, or in sparse blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvm.error import InvalidValue
from tvm.relay._rewriting import array_of, attrs_of, call_of, is_call, remade, replaced
from tvm.relay.expr import Call, Constant, Expr, Function, Var, const, free_vars, var
from tvm.relay.transform._passes import rewriting
from tvm.transform import Pass

SPARSE_PARTS = ("data", "indices", "indptr")


def sparse_blocks(matrix: np.ndarray, block_size: Sequence[int]) -> list[np.ndarray]:
    """The blocks that aren't all zero, their columns, and where each row of blocks starts."""
    (rows, columns), (height, width) = matrix.shape, block_size
    if rows % height or columns % width:
        raise InvalidValue(f"a weight of shape {matrix.shape} doesn't divide into blocks of {(height, width)}")
    blocks = matrix.reshape(rows // height, height, columns // width, width).swapaxes(1, 2)
    kept = (blocks != 0).any(axis=(2, 3))
    return [blocks[kept], kept.nonzero()[1].astype("int32"), np.cumsum([0, *kept.sum(axis=1)], dtype="int32")]


def is_sparse(weight: np.ndarray, threshold: float) -> bool:
    return bool(weight.size and np.mean(weight == 0) >= threshold)


def is_plain_dense(call: Expr) -> bool:
    return is_call(call, "nn.dense") and not call.attrs.out_dtype


def is_plain_conv(call: Expr, layout: str, kernel_size: int) -> bool:
    """Whether `nn.sparse_conv2d`, which keeps the image's size, computes the same."""
    if not is_call(call, "nn.conv2d"):
        return False
    attrs, kernel = attrs_of(call), {"NHWC": "HWIO", "NCHW": "OIHW"}.get(layout, "")
    if (attrs["data_layout"], attrs["kernel_layout"], attrs["out_layout"] or layout) != (layout, kernel, layout):
        return False
    window = {call.args[1].checked_type.dims[kernel.index(axis)] for axis in "HW"}
    is_dense = attrs["strides"] == attrs["dilation"] == (1, 1) and attrs["groups"] == 1 and not attrs["out_dtype"]
    return is_dense and window == {kernel_size} and set(attrs["padding"]) == {kernel_size // 2}


def conv_blocks(weight: np.ndarray, block_size: Sequence[int], layout: str, kernel_size: int) -> list[np.ndarray]:
    matrix = weight.reshape(-1, weight.shape[-1]).T if layout == "NHWC" else weight.reshape(len(weight), -1)
    data, *places = sparse_blocks(matrix, block_size)
    return [data[..., 0] if kernel_size == block_size[1] == 1 else data, *places]


def _with_new_weights(name: str, rule: Callable[[Call], Expr | None]) -> Pass:
    """New variables become parameters, after those that are still used."""

    def change(function: Function) -> Function:
        body = replaced(function.body, lambda old, new: (rule(new) if is_call(new) else None) or new)
        used, were_used = dict.fromkeys(free_vars(body)), set(free_vars(function.body))
        params = [param for param in function.params if param in used or param not in were_used]
        params += [each for each in used if each not in were_used]
        return Function(params, body, function.ret_type, function.type_params, function.attrs)

    return rewriting(name, 4, change)


def _sparse_weights(names: Sequence[str], shapes: Sequence[Sequence[int]]) -> Callable[[Expr], list[Var] | None]:
    """A shape is that of the blocks, followed by the lengths of the two vectors."""
    by_name = {str(name): [int(n) for n in shape] for name, shape in zip(names, shapes, strict=True)}
    made: dict[Expr, list[Var]] = {}

    def parts(weight: Expr) -> list[Var] | None:
        if isinstance(weight, Var) and weight.name_hint in by_name and weight not in made:
            *blocks, count, rows = by_name[weight.name_hint]
            kinds = (blocks, weight.checked_type.dtype), ([count], "int32"), ([rows], "int32")
            made[weight] = [
                var(f"{weight.name_hint}.{part}", None, *kind) for part, kind in zip(SPARSE_PARTS, kinds, strict=True)
            ]
        return made.get(weight)

    return parts


def DenseToSparse(weight_name: Sequence[str], weight_shape: Sequence[Sequence[int]]) -> Pass:
    parts = _sparse_weights(weight_name, weight_shape)

    def rule(call: Call) -> Expr | None:
        weights = parts(call.args[1]) if is_plain_dense(call) else None
        return call_of("nn.sparse_dense", call.args[0], *weights) if weights else None

    return _with_new_weights("DenseToSparse", rule)


def _sparse_conv(call: Call, weights: Sequence[Expr], layout: str, kernel_size: int) -> Any:
    return call_of("nn.sparse_conv2d", call.args[0], *weights, layout=layout, kernel_size=(kernel_size,) * 2)


def Conv2dToSparse(
    weight_name: Sequence[str], weight_shape: Sequence[Sequence[int]], layout: str, kernel_size: int
) -> Pass:
    parts = _sparse_weights(weight_name, weight_shape)

    def rule(call: Call) -> Expr | None:
        weights = parts(call.args[1]) if is_call(call, "nn.conv2d") else None
        return (
            _sparse_conv(call, weights, layout, kernel_size)
            if weights and is_plain_conv(call, layout, kernel_size)
            else None
        )

    return _with_new_weights("Conv2dToSparse", rule)


def Conv2dToSparse2(layout: str, kernel_size: int, blocksize: Sequence[int], sparsity_threshold: float) -> Pass:
    """For weights that are constants."""

    def rule(call: Call) -> Expr | None:
        if not (is_call(call, "nn.conv2d") and isinstance(weight := call.args[1], Constant)):
            return None
        if not (is_plain_conv(call, layout, kernel_size) and is_sparse(array_of(weight), sparsity_threshold)):
            return None
        arrays = conv_blocks(array_of(weight), blocksize, layout, kernel_size)
        return _sparse_conv(call, [const(array, array.dtype.name) for array in arrays], layout, kernel_size)

    return _with_new_weights("Conv2dToSparse2", rule)


def transposed_weight(call: Expr) -> Var | None:
    """The variable in `dense(x, transpose(variable))`."""
    if not (is_call(call, "nn.dense") and is_call(turn := call.args[1], "transpose")):
        return None
    is_turned = not turn.attrs.axes or [axis % 2 for axis in turn.attrs.axes] == [1, 0]
    return turn.args[0] if is_turned and isinstance(turn.args[0], Var) else None


def SimplifyFCTranspose(target_weight_name: Sequence[str]) -> Pass:
    """For the weights of these names, a dense layer takes a parameter "<name>.T" in the place of their transpose."""
    made: dict[Var, Var] = {}

    def rule(call: Call) -> Expr | None:
        if (weight := transposed_weight(call)) is None or weight.name_hint not in target_weight_name:
            return None
        turned = made.setdefault(weight, Var(f"{weight.name_hint}.T", call.args[1].checked_type))
        return remade(call, [call.args[0], turned])

    return _with_new_weights("SimplifyFCTranspose", rule)
