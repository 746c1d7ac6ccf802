"""Activating bundles on a running line, and rolling back those that fail."""
