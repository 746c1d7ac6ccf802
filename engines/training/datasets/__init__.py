"""Training samples, from the simulator or from labelled sheets."""
