"""Tests of `engines.runtime` that need no GPU."""
