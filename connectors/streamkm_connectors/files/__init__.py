"""Sources and sinks for files and the standard streams."""
