"""Running a job under a setting: exec and savings."""

COMMANDS = ()
