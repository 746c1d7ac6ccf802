"""Creating and restoring a line's backup archive."""
