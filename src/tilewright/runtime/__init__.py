"""Runs compiled Plans. It imports nothing of the compiler. Internal."""
