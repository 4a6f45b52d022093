"""Quantises a float32 graph on calibration data. `pipeline.py` reads as the order in which that happens."""
