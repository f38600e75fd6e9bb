"""Serve a T5 encoder's per-token encodings, attention weights and position bias over HTTP."""
