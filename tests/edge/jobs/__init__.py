"""Tests of `edge.jobs`."""
