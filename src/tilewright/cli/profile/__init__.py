"""Where a model's time goes: the measurement, and the forms in which it is shown."""
