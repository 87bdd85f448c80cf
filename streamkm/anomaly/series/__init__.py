"""Scoring of features in time order, and event time."""
