"""Convolutions whose weights are mostly zero become `nn.sparse_conv2d`."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tvm.relay.data_dep_optimization.utils import Params, SparseAnalysisResult, add_sparse_weights, applied
from tvm.relay.expr import Expr, Function
from tvm.relay.transform._sparse import Conv2dToSparse, Conv2dToSparse2, conv_blocks, is_plain_conv


def process_params(
    expr: Expr,
    params: Params,
    block_size: Sequence[int],
    sparsity_threshold: float,
    layout: str,
    kernel_size: int,
    reg_task_input: bool = True,
) -> SparseAnalysisResult:
    """Changes `params`, and gives what `Conv2dToSparse` takes. No tuner here has inputs for `reg_task_input` to set."""
    is_convertible = functools.partial(is_plain_conv, layout=layout, kernel_size=kernel_size)
    blocks_of = functools.partial(conv_blocks, block_size=block_size, layout=layout, kernel_size=kernel_size)
    return add_sparse_weights(expr, params, sparsity_threshold, is_convertible, blocks_of)


def convert(
    func: Expr,
    params: Params,
    blocksize: Sequence[int],
    sparsity_threshold: float,
    layout: str = "NHWC",
    kernel_size: int = 1,
) -> tuple[Function, Params]:
    weights = process_params(func, params, blocksize, sparsity_threshold, layout, kernel_size)
    return applied(Conv2dToSparse(*weights, layout, kernel_size), func), params


def convert2(
    func: Expr, params: Params, blocksize: Sequence[int], sparsity_threshold: float, layout: str, kernel_size: int
) -> tuple[Function, Params]:
    """For weights that are constants."""
    return applied(Conv2dToSparse2(layout, kernel_size, blocksize, sparsity_threshold), func), params
