"""The Kernels pane."""
