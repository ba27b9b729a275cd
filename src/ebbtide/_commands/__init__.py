"""A module for each command. All load at every start, so they import their work only when run."""
