"""Replacing activations, and training a rewritten body to behave like the original."""
