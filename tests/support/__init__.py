"""Harnesses, fakes and test data generators."""
