"""Blending and the tabular model."""
