"""Decoding, preprocessing, perceptual hashes and hair removal."""
