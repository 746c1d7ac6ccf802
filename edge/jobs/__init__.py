"""Jobs: their reference pages, their delivery state, and the matching of scans to pages."""
