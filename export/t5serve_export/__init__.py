"""Turns a checkpoint into a bundle. Internal: `t5serve export` runs it in a process of its own."""
