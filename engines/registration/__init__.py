"""Aligning a scan to its reference, and validating the alignment."""
