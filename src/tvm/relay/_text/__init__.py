"""Relay's text, written and read in TVM's own syntax."""
