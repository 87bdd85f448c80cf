"""Groups alerts and series events into incidents."""
