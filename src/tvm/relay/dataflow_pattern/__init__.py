"""Patterns that find parts of a Relay program, to rewrite them or make functions of them. See docs/relay-passes.md."""

from tvm.relay._operator import get
from tvm.relay.dataflow_pattern.matching import match
from tvm.relay.dataflow_pattern.patterns import *
from tvm.relay.dataflow_pattern.rewriting import DFPatternCallback, partition, rewrite
from tvm.relay.expr import Expr
