"""The Textual app and the state of the screen."""
