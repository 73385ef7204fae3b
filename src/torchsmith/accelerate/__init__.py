"""The fast path: torch's headers are compiled once, and every later compile reuses them."""
