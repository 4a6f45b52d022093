"""Whole models as classic programs hold them: graph JSON, a library of functions, and parameters."""
