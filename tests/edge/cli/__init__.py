"""Tests of the command line on files."""
