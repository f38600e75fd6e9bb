"""The earlier name of `state_dict.py`, until its importers have moved."""

from t5serve_export.checkpoint.state_dict import StackName

__all__ = ["StackName"]
