"""Check a new bundle against the reference libraries."""
