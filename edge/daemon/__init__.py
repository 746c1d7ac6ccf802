"""The processes behind `sheetgate run`."""
