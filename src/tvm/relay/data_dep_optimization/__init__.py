"""Rewrites that depend on the weights' values, and change those too. Each gives the new function and parameters."""

from tvm.relay.data_dep_optimization import bsr_conv2d, bsr_dense, simplify_fc_transpose, utils
