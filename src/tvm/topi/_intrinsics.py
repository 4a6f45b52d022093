"""The tensor intrinsics that topi offers to the authors of schedules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import te, tir
from tvm._views import sizes
from tvm.error import InvalidValue
from tvm.target.codegen import get_simd_32bit_lanes as get_simd_32bit_lanes
from tvm.te.operation import TensorIntrin


def _buffer(tensor: te.Tensor, strides: Sequence[Any] | None) -> tir.Buffer:
    return tir.decl_buffer(tensor.shape, tensor.dtype, tensor.name, strides=strides)


def _copy(shapes: Sequence[Any], strides: Sequence[Any], dtype: str, call: Any) -> TensorIntrin:
    source = te.placeholder(shapes[0], dtype, "source")
    copy = te.compute(shapes[1], lambda *i: source(*i), "copy")
    binds = {source: _buffer(source, strides[0]), copy: _buffer(copy, strides[1])}
    return te.decl_tensor_intrin(copy.op, lambda ins, outs: call(ins[0], outs[0]), binds=binds)


def intrin_wmma_load_matrix_A(
    strides_dst: Any, strides_from: Any, shape: Any, layout: str, A_shape: Any, C_shape: Any, in_dtype: str
) -> TensorIntrin:
    """`shape` is the product's (m, n, k). The first of `strides_from` leads from one row or column to the next."""

    def load(matrix: tir.Buffer, fragment: tir.Buffer) -> Any:
        m, n, k = sizes(shape)
        return tir.tvm_load_matrix_sync(fragment.data, m, n, k, 0, matrix.data, strides_from[0], layout)

    return _copy((A_shape, C_shape), (strides_from, strides_dst), in_dtype, load)


intrin_wmma_load_matrix_W = intrin_wmma_load_matrix_A


def intrin_wmma_store_matrix(
    strides_dst: Any, strides_from: Any, shape: Any, out_dtype: str, A_shape: Any, C_shape: Any
) -> TensorIntrin:
    def store(fragment: tir.Buffer, matrix: tir.Buffer) -> Any:
        m, n, k = sizes(shape)
        return tir.tvm_store_matrix_sync(fragment.data, m, n, k, 0, matrix.data, strides_dst[0], "row_major")

    return _copy((A_shape, C_shape), (strides_from, strides_dst), out_dtype, store)


def intrin_wmma_gemm(
    AL_gemm: te.Tensor,
    WL_gemm: te.Tensor,
    CL_compute: te.Tensor,
    strides_A: Any,
    strides_W: Any,
    strides_Conv: Any,
    shape: Any,
) -> TensorIntrin:
    def parts(ins: Sequence[tir.Buffer], outs: Sequence[tir.Buffer]) -> tuple[Any, ...]:
        (left, right), (sums,), (m, n, k) = ins, outs, sizes(shape)
        reset = tir.tvm_fill_fragment(sums.data, m, n, k, 0, 0)
        update = tir.tvm_mma_sync(sums.data, 0, left.data, 0, right.data, 0, sums.data, 0)
        return [reset, update], reset, update

    tensors = zip((AL_gemm, WL_gemm, CL_compute), (strides_A, strides_W, strides_Conv), strict=True)
    return te.decl_tensor_intrin(CL_compute.op, parts, binds={x: _buffer(x, strides) for x, strides in tensors})


def _dot_products(lanes: int | None, dtypes: Sequence[str]) -> TensorIntrin:
    """Four bytes times each of `lanes` rows of four, or with None times one. The back end picks the instructions."""
    if not set(dtypes) <= {"int8", "uint8"}:
        raise InvalidValue(f"a dot product of bytes takes int8 or uint8, not {dtypes}")
    wide, rows = "uint32" if set(dtypes) == {"uint8"} else "int32", [lanes] if lanes else []
    x, w, k = te.placeholder((4,), dtypes[0], "x"), te.placeholder((*rows, 4), dtypes[1], "w"), te.reduce_axis((0, 4))
    y = te.compute((lanes or 1,), lambda i: te.sum(x[k].astype(wide) * w(*[i] * len(rows), k).astype(wide), k), "y")

    def parts(ins: Sequence[tir.Buffer], outs: Sequence[tir.Buffer]) -> tuple[Any, ...]:
        def stored(keeps: bool, adds: bool) -> Any:
            ib = tir.ir_builder.create()
            with ib.for_range(0, lanes or 1, kind="vectorize") as i:
                pairs = [(ins[0][n], ins[1][(*[i] * len(rows), n)]) for n in range(4 * adds)]
                start = outs[0][i] if keeps else tir.const(0, wide)
                ib.emit(outs[0].vstore(i, sum((a.astype(wide) * b.astype(wide) for a, b in pairs), start)))
            return ib.get()

        return stored(False, True), stored(False, False), stored(True, True)

    binds = {each: _buffer(each, [te.var("stride") for _ in each.shape]) for each in (x, w, y)}
    return te.decl_tensor_intrin(y.op, parts, binds=binds)


def dp4a(
    x_scope: str = "local", y_scope: str = "local", z_scope: str = "local", dtypes: Sequence[str] = ("int8", "int8")
) -> TensorIntrin:
    """An intrinsic takes tensors of any scope."""
    return _dot_products(None, dtypes)


def dot_16x1x16_uint8_int8_int32() -> TensorIntrin:
    return _dot_products(16, ("uint8", "int8"))


dot_16x1x16_uint8_int8_int32_cascadelake = dot_16x1x16_uint8_int8_int32_skylake = dot_16x1x16_uint8_int8_int32


def dot_int8_int8_int32_neon_82(int32_lanes: int, dtype: str = "uint") -> TensorIntrin:
    return _dot_products(int32_lanes, [f"{dtype}8"] * 2)


def dot_int8_int8_int32_neon() -> TensorIntrin:
    return _dot_products(4, ("int8", "int8"))
