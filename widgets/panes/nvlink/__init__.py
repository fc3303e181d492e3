"""The NVLink pane."""
