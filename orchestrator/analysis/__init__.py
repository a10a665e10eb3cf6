"""Pure functions from runs and traces to answers."""
