"""Verdicts and trust: suppression rules, and the combiner's learned weights."""
