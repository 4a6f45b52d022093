"""Drives compilation: from a graph, or a schedule, to a Plan. Internal."""
