"""Sizes, /proc files, messages and exceptions, which every layer uses."""
