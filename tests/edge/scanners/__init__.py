"""Tests of `edge.scanners`."""
