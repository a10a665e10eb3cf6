"""The root service: it serves every feature over HTTP, and keeps the queue and the holds."""
