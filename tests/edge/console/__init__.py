"""Tests of `edge.console`, and of the journal queries and reports that it serves."""
