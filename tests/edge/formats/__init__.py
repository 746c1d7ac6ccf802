"""Tests of `edge.formats`."""
