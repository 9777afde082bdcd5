"""Where and why an int8 model differs from its float original."""
