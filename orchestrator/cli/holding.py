"""A standing setting: hold and release."""

COMMANDS = ()
