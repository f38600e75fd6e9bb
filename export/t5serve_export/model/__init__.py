"""The model, in torch. Read `attention.py` first."""
