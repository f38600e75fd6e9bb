"""The earlier name of `loader.py`, until its importers have moved."""

from t5serve.loader import open_engine as open_engine
