"""`exec` and `hold()`: a job under one setting, or under the answer of a sweep or a tuning."""
