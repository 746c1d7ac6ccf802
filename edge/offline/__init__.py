"""Inspection, training and evaluation on files, without a running line."""
