"""The inspection process, its scan acquisition thread and the daemon's client."""
