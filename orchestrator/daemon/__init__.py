"""The supervisor, as a service or in the foreground."""
