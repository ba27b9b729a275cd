"""Starts the running program again, under the launcher."""
