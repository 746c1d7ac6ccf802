"""Matching the reference's blur and colour to an aligned scan, as input to the detector."""
