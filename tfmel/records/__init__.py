"""Reading and writing TFRecords."""
