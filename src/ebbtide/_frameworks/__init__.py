"""Connects the library to the allocators and graphs of array frameworks."""
