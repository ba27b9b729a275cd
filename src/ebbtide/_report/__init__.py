"""Where a traced job's memory went, and what budget it needs."""
