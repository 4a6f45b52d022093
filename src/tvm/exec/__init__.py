"""The classic names of the `tilewright rpc` commands."""
