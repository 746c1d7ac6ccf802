"""The rendering process, and the daemon's cache of rendered pages."""
