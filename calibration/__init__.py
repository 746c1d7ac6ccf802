"""Estimation, validation and storage of scanner and press calibrations."""
