"""From the model to ONNX."""
