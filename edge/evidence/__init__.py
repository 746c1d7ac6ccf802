"""Encoding and storing the images that are kept of a sheet."""
