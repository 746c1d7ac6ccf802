"""Detecting, grouping and verifying defect candidates."""
