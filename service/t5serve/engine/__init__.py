"""The engine: tokenizing, batching and outputs, with no web framework in it. Internal."""
