"""Exporting a run to formats that load without tfmel."""
