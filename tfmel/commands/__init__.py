"""One function per command. `tfmel.cli` parses the flags and calls them."""
