"""The events that a process records, and the trace file that stores them."""
