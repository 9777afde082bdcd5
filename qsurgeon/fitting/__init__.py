"""Measuring what each error costs at the outputs, and choosing scales, ranges and weights by it."""
