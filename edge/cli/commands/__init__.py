"""One module for each command of `sheetgate`."""
