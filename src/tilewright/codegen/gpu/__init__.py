"""Source code and binaries for GPUs."""
