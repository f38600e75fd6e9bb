"""How each precision stores its weights."""
