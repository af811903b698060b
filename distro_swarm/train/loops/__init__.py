"""Runs whose model, data and loss are in each peer's own script."""
