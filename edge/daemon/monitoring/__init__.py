"""Alarms, drift detection and the audit of configuration changes."""
