"""Relay's library of lists and trees, which is out of scope."""

from tvm.relay._operator import refused

Prelude = refused("the prelude's algebraic data types are")
