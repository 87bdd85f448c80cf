"""Sources and sinks for streamkm: files, Kafka and webhooks."""
