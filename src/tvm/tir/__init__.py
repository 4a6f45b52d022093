"""Expressions, buffers and hand-written statements."""

from tvm.tir import ir_builder as ir_builder
from tvm.tir.buffer import Buffer as Buffer
from tvm.tir.buffer import decl_buffer as decl_buffer
from tvm.tir.data_layout import BijectiveLayout, Layout, bijective_layout, layout
from tvm.tir.expr import *
from tvm.tir.op import *
from tvm.tir.tracing import trace
