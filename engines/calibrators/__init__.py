"""Calibration routines that need the registration stage."""
