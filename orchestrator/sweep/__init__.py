"""The runner: choose, apply, settle, measure, judge, record."""
