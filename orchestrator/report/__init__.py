"""Charts and the offline HTML report."""
