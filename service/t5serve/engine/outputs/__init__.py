"""From what the graph returns to the tensors that were asked for."""
