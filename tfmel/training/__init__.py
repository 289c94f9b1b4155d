"""Devices, callbacks, fitting and predicting. Takes any iterable of batches, on either backend."""
