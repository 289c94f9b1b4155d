"""Batched image ops for TensorFlow and JAX, and the policies that sample their parameters on the host."""
