"""The earlier names of `options.py`, until its importers have moved."""

from t5serve.bundle.options import DEFAULT_MODEL, ExportJob, ExportUnavailable, public_name
from t5serve.bundle.options import ExportOptions as Source

__all__ = ["DEFAULT_MODEL", "ExportJob", "ExportUnavailable", "Source", "public_name"]
