"""Tests of `edge.daemon`, through the running daemon."""
