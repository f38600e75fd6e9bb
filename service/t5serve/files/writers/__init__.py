"""One writer for each form of output."""
