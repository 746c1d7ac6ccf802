"""Tests of `edge.updates`."""
