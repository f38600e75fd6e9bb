"""The HTTP layer: reads requests, calls the engine and writes replies. Internal."""
