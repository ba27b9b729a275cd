"""The live view of running jobs."""
