"""A whole node: what watching and tuning every job saves and costs, and how it bears faults."""
