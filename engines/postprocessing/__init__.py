"""Measuring and drawing detected defects."""
