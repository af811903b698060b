"""Measurements of the product. docs/results.md says how to run them."""
