"""Samplers, and the pipelines that turn records into batches."""
