"""Backends, devices, precision and multi-host execution."""
