"""Tests of `engines.detection`."""
