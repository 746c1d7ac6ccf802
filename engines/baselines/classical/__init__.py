"""The classical system that the paper replaced (its section 3), as a baseline."""
