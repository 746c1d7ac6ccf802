"""Commissioning a line: calibration, installation diagnostics, and backup and restore."""
