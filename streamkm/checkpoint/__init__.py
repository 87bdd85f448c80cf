"""Snapshots: the stored schema, mappers, migrations, the file format and the state directory."""
