"""Many cards and many applications: fleet and advise."""

COMMANDS = ()
