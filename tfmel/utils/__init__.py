"""Errors, logging, progress, atomic I/O and system information."""
