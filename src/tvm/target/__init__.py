"""Targets, in the spellings of every release."""

from tvm.target import codegen
from tvm.target._presets import *
from tvm.target._target import (
    Target,
    TargetFeatures,
    TargetKind,
    VirtualDevice,
    create,
    current_target,
    detect_target_from_device,
    list_tags,
    register_tag,
)
from tvm.target.codegen import get_simd_32bit_lanes, llvm_version_major
from tvm.target.generic_func import GenericFunc, generic_func, get_native_generic_func, override_native_generic_func
from tvm.tir.intrinsic_rules import register_intrin_rule
