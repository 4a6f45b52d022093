"""Expressions, buffers and hand-written statements."""

from tvm._modules import missing_attribute
from tvm.tir import expr
from tvm.tir import ir_builder as ir_builder
from tvm.tir.buffer import Buffer as Buffer
from tvm.tir.buffer import decl_buffer as decl_buffer
from tvm.tir.data_layout import BijectiveLayout, Layout, bijective_layout, layout
from tvm.tir.expr import *
from tvm.tir.fragments import *
from tvm.tir.op import *
from tvm.tir.tracing import trace


def __getattr__(name: str) -> object:
    """These two are defined above this package."""
    if name == "Any":
        return expr.Any
    if name == "convert":
        from tvm.runtime import convert

        return convert
    return missing_attribute(__name__)(name)
