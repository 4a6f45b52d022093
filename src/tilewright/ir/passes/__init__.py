"""Rewrites of whole functions, shared by the back ends."""
