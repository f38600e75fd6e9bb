"""The earlier names of `helpers.py`, until its importers have moved."""

from tests.export.helpers import export_error as refusal_of
from tests.export.helpers import open_checkpoint as opened

__all__ = ["opened", "refusal_of"]
