"""A Plan as bytecode for the native driver, and what Python does when that driver returns to it."""
