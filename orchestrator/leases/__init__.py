"""Leases: the right to keep GPUs at a setting for a while. Borrower, lender, holder, records and savings."""
