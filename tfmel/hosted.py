"""Helpers for the Kaggle and Colab notebooks."""

from tfmel.utils.default_paths import find_packed_records as packed_records
from tfmel.utils.interruption import compute_remaining_seconds

__all__ = ["compute_remaining_seconds", "packed_records"]
