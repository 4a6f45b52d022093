"""Dense layers whose weights are mostly zero become `nn.sparse_dense`."""

from __future__ import annotations

from collections.abc import Sequence

from tvm.relay.data_dep_optimization.utils import Params, SparseAnalysisResult, add_sparse_weights, applied
from tvm.relay.expr import Expr, Function
from tvm.relay.transform._sparse import DenseToSparse, is_plain_dense, sparse_blocks


def process_params(
    expr: Expr, params: Params, block_size: Sequence[int], sparsity_threshold: float
) -> SparseAnalysisResult:
    """Changes `params`, and gives what `DenseToSparse` takes."""
    return add_sparse_weights(
        expr, params, sparsity_threshold, is_plain_dense, lambda weight: sparse_blocks(weight, block_size)
    )


def convert(func: Expr, params: Params, blocksize: Sequence[int], sparsity_threshold: float) -> tuple[Function, Params]:
    return applied(DenseToSparse(*process_params(func, params, blocksize, sparsity_threshold)), func), params
