"""Network definitions, training and ONNX export. Nothing outside this package imports torch."""
