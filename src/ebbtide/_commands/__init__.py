"""The command line. Every start loads all commands, so each imports its work only when run."""
