"""Supervised child processes, remote calls and shared memory."""
