"""Importers, which turn a framework's model into a graph. Internal."""
