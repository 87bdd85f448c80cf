"""Scoring of a record against the past of its key."""
