"""A Jupyter kernel that runs under the launcher."""
