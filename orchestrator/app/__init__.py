"""What each command does, callable from Python. Nothing here prints or exits."""
