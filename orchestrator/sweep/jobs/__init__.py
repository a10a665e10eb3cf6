"""The shapes of work that a runner can measure."""
