"""Tests of `edge.gates`."""
