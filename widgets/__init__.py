"""The screen as lines of text. A pane draws a snapshot, and reads nothing else."""
