"""The runner, and the protocol of one run."""
