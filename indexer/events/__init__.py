"""Engines' wire formats, read into one event model."""
