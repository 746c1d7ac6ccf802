"""`sheetgate doctor`: checks of the host and the line, and the support archive."""
