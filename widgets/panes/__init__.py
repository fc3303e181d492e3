"""One pane for each subject."""
