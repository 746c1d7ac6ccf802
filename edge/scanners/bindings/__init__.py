"""ctypes bindings of the scanners' C libraries."""
