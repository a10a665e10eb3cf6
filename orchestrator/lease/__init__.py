"""A lease: the right to hold GPUs at a setting for a while. These are the parts that lender and borrower share."""
