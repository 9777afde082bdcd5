"""Samples, labels and the statistics taken from them."""
