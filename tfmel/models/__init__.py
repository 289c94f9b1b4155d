"""Backbones, heads and pretrained weights, on either Keras backend."""
