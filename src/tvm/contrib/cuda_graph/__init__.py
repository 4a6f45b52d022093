"""The graph executor under its name for CUDA graphs."""
