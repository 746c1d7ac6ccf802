"""Tests of `edge.commissioning`."""
