"""A user's job under `exec` or `tune`: starting it, passing its output on, and which processes are its own."""
