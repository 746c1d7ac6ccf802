"""The line: scanners, jobs, gates, the journal, the daemon and the command line."""
