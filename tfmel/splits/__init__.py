"""Duplicates, groups, folds, the leakage filter and training provenance."""
