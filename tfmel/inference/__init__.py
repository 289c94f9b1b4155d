"""Scoring with a network: test-time augmentation and Grad-CAM. Independent of training."""
