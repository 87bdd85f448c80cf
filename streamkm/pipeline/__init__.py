"""The pipeline from a source to the sinks: reader, runner, result rows and checkpoints."""
