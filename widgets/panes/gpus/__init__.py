"""The GPUs pane and the History pane."""
