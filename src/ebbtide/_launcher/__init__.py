"""The process behind `ebbtide run`, which starts a job and keeps it within its budget."""
