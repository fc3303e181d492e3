"""One small module per command, imported on use."""
