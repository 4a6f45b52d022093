"""The graph executor that times each node."""
