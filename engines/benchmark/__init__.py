"""Latency and memory benchmarks of the inspection and its baselines."""
