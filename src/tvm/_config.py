"""The options of a `PassContext`. TVM's own passes are absent, so one that only tunes them is accepted and no more."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping

from tilewright.ir.passes.guard import is_checked_mode
from tvm.error import InvalidValue, TVMError

_FIELDS = {
    "tir.UnrollLoop": (
        "auto_max_step", "auto_max_depth", "auto_max_extent", "explicit_unroll", "unroll_local_access",
    ),
    "tir.LoopPartition": (
        "partition_const_loop", "no_unroll_loop_with_extent_one", "unroll_loop_with_partition_hint_no_interval",
    ),
    "tir.InjectDoubleBuffer": ("split_loop",),
    "tir.HoistIfThenElse": ("support_block_scope_hosting",),
    "tir.HoistExpression": ("hoisted_conditionals", "hoisted_let_bindings"),
    "tir.RemoveNoOp": ("use_dataflow_analysis", "max_simplification_steps"),
    "tir.ReduceBranchingThroughOvercompute": ("use_dataflow_analysis",),
    "tir.Simplify": (
        "transitively_prove_inequalities", "propagate_knowns_to_prove_conditional",
        "propagate_knowns_to_simplify_expressions", "convert_boolean_to_and_of_ors",
        "apply_constraints_to_boolean_branches",
    ),
}  # fmt: skip
_OPTIONS = (
    *_FIELDS,
    "ir.enable_si_builder", "te.keep_schedule_record", "relay.frontend.fill_span", "relay.fallback_device_type",
    "relay.FuseOps.link_params", "relay.FuseOps.max_depth", "relay.remove_standalone_reshapes.enable",
    "relay.ToMixedPrecision.keep_orig_output_dtype",
    "relay.backend.disable_compile_engine_cache", "relay.backend.tir_converter", "relay.backend.use_auto_scheduler",
    "relay.backend.use_meta_schedule", "relay.backend.use_meta_schedule_dispatch",
    "tir.add_lower_pass", "tir.debug_keep_trivial_loop", "tir.detect_global_barrier", "tir.disable_assert",
    "tir.disable_cse_tir", "tir.disable_storage_rewrite", "tir.disable_vectorize",
    "tir.enable_buffer_level_predication", "tir.enable_equiv_terms_in_cse_tir", "tir.instrument_bound_checkers",
    "tir.is_entry_func", "tir.merge_static_smem", "tir.noalias", "tir.ptx_ldg32", "tir.use_async_copy",
    "tir.usmp.algorithm", "tir.usmp.enable",
)  # fmt: skip

_RENAMED = {
    "restricted_func": "tir.noalias",
    **{name: f"tir.{name}" for name in ("add_lower_pass", "detect_global_barrier", "instrument_bound_checkers")},
    **{name: f"tir.{name}" for name in ("disable_assert", "disable_vectorize")},
}
_EARLY_HINTS = (
    "auto_unroll_max_step", "auto_unroll_max_depth", "auto_unroll_max_extent", "unroll_explicit", "data_alignment",
    "offset_factor", "partition_const_loop", "double_buffer_split_loop", "disable_select_rewriting",
)  # fmt: skip


def require_known(names: Collection[str], known: Collection[str], owner: str) -> None:
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(str(name), known, 1)
            raise InvalidValue(f"{owner} has no option {name!r}" + (f"; is it {nearest[0]!r}?" if nearest else ""))


def option_types() -> dict[str, str]:
    """By TVM's names for them. Its switches are integers."""
    others = {"tir.add_lower_pass": "Array"}
    others |= dict.fromkeys(("relay.backend.tir_converter", "tir.usmp.algorithm"), "runtime.String")
    return dict.fromkeys(_OPTIONS, "IntImm") | {name: f"{name}Config" for name in _FIELDS} | others


def check_config(config: Mapping[str, object]) -> None:
    require_known(config, _OPTIONS, "PassContext")
    for name, fields in _FIELDS.items():
        given = config.get(name, {})
        if not isinstance(given, Mapping):
            raise InvalidValue(f"the option {name!r} is a dictionary with any of {', '.join(fields)}")
        require_known(given, fields, name)
    if config.get("tir.add_lower_pass"):
        raise TVMError("passes of your own over TVM's loop IR (tir.add_lower_pass) are left out of Tilewright")
    if config.get("tir.instrument_bound_checkers") and not is_checked_mode():
        raise TVMError("tir.instrument_bound_checkers needs checked mode; set TILEWRIGHT_CHECKED=1")
    if not config.get("tir.noalias", True):
        raise TVMError("tir.noalias can't be turned off: a kernel's outputs must not overlap its other arguments")


def from_early_options(options: Mapping[str, object]) -> dict[str, object]:
    """The config for the options of 0.6's `build_config`."""
    given = {name: value for name, value in options.items() if (name, value) != ("dump_pass_ir", False)}
    require_known(given, [*_RENAMED, *_EARLY_HINTS], "build_config")
    return {_RENAMED[name]: value for name, value in given.items() if name in _RENAMED}
