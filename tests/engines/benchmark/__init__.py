"""Tests of `engines.benchmark`."""
