"""Online k-means estimators and their shared state."""
