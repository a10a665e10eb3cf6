"""Tuning a job as it runs: what is observed, the loop around the controller, and the record that it leaves."""
