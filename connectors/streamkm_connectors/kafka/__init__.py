"""The Kafka source and sink. Their logic is client-independent, with a thin adapter for each client library."""
