"""Tests of `engines.checks`."""
