"""Reproducing the paper: its other detectors, its classifier, its Table 1 and its training procedure."""
