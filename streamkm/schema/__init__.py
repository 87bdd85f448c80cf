"""Schema inference, and the decoding of field values into features."""
