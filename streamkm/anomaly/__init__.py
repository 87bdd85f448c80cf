"""Outlier detection: scorers, calibration, change detection, incidents and feedback."""
