"""One writer for each kind of OUTPUT. Each also reads back the results that are there."""
