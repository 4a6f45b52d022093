"""The tuner: spaces of candidates, searches over them, measuring in other processes, and logs."""
