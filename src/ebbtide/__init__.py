"""A tensor memory manager: a program runs in the memory it has, not the memory it asks for."""

__version__ = "0.1.0"

__all__ = ["__version__"]
