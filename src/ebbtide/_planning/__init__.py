"""Predicts a program's page accesses, and simulates paging from a trace."""
