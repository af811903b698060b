"""Benchmarks of whole swarms, with real processes and sockets. docs/results.md holds their figures."""
