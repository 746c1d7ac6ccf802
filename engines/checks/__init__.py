"""Deterministic checks that compare the registered scan with the unfitted reference."""
