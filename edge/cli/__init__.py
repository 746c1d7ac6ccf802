"""The `sheetgate` command line."""
