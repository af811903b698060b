"""Benchmarks of the optimizer alone, with simulated peers and no network."""
