"""The version of tfmel."""

__version__ = "0.4.0"
