"""Anomaly detection on printed decor, which has no reference page to register to. See docs/decor.md."""
