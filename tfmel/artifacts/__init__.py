"""The run directory and its stored formats."""
