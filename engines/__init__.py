"""From a page and its scan to a verdict: the inspection pipeline, its runtimes and models."""
