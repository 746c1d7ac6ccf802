"""Creating and caching the inspectors that a line's configuration and jobs require."""
