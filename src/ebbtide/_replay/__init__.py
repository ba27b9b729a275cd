"""Runs recorded allocations through the pool: the readers, the replay and the export."""
