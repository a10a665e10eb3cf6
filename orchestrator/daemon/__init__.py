"""The service: its HTTP API, its clients and its metrics."""
