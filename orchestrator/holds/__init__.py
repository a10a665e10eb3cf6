"""Holds: a site's standing settings, their files, their keeper and their service."""
