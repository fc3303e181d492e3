"""The one-off commands that check a node or read what another tool printed."""
