"""The account of a node: what each job used of each GPU, its rows in the database, and `savings`."""
