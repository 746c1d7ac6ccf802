"""Scan sources: a watched directory, or a live scanner that implements `base.Scanner`."""
