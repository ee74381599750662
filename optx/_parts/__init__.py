"""Steps on part of a leaf: what is not frozen, or the rows of a `Rows`."""
