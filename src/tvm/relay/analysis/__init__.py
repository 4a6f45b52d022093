"""Questions about Relay programs. See docs/relay-passes.md."""

from tvm.relay.analysis._counts import (
    LayerCounter,
    count_layers,
    get_total_mac_number,
    list_fake_quantized_op_freqs,
    list_op_freqs,
)
from tvm.relay.analysis._form import (
    all_vars,
    alpha_equal,
    check_basic_block_normal_form,
    check_constant,
    graph_equal,
    well_formed,
)
from tvm.relay.analysis._parts import extract_fused_functions, extract_intermdeiate_expr, post_order_visit
from tvm.relay.analysis._types import all_dtypes, all_type_vars, bound_type_vars, check_kind, free_type_vars
from tvm.relay.analysis.call_graph import CallGraph
from tvm.relay.analysis.feature import Feature, detect_feature
from tvm.relay.data_dep_optimization.simplify_fc_transpose import search_fc_transpose
from tvm.relay.expr import bound_vars, free_vars
