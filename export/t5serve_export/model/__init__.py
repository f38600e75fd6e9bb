"""The model, in torch. Read `attention.py` first, then `buckets.py`, `encoder.py` and `decoder.py`."""
