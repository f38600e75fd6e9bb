"""The earlier name of `loader.py`, until its importers have moved."""

from t5serve_export.checkpoint.loader import Checkpoint, fetch_checkpoint

__all__ = ["Checkpoint", "fetch_checkpoint"]
