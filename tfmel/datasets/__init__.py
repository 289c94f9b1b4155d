"""Reading any source into one index table."""
