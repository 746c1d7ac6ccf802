"""The per-pixel work, as torch modules that become the shipped ONNX graphs."""
