"""A trained network rebuilt from its spec and weights as a plain graph, for ONNX Runtime and for exports."""
