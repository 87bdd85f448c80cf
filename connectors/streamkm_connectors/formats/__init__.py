"""Decoders from encoded records to columns, and encoders from result rows to bytes."""
