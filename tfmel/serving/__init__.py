"""The web page and HTTP API of `tfmel serve`."""
