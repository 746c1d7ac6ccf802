"""Each sheet's path through the daemon, from its source to the gate."""
