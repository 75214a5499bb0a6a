"""A check's report as one page that needs no script and no network."""
