"""The report: its statistics, plots and HTML page."""
