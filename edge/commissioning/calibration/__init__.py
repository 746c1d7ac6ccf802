"""`sheetgate calibrate`: the routines, their scan sources and the interactive wizard."""
