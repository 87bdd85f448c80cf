"""Batch clustering of in-memory data: initialization, Lloyd's algorithm, global k-means and the selection of k."""
