"""From the model to ONNX: trace it with no weights, then write the graph and the weights, a tensor at a time."""
