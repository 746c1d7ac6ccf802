"""File formats. `read_page`, `read_scan` and `open_pages` select the decoder for a file."""
