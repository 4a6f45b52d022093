"""Where Relay's parser was until 0.12."""

from tvm.relay.parser import SpanCheck, fromtext, parse, parse_expr

__all__ = ["SpanCheck", "fromtext", "parse", "parse_expr"]
