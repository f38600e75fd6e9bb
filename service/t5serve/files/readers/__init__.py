"""One reader for each kind of input. Each yields records, and a reject in the place of one that is malformed."""
