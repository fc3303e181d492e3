"""The Ranks pane."""
