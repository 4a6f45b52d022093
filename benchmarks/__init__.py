"""Races and checks on real models. Run the modules from the repository root: `python -m benchmarks.cpu`."""
