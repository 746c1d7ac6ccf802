"""Preparing the reference and the raw scan: flat-field correction, sheet localisation and dust."""
