"""Moved to `d9mlint.tables`."""

from d9mlint.tables.index import Tables
from d9mlint.tables.schema import Row, Stream

__all__ = ["Row", "Stream", "Tables"]
