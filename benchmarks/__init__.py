"""t5serve beside its peers. Run `make bench`; docs/performance.md has the method."""
