"""Tests of `engines.decor`, alone and through the daemon."""
