"""Players: live or recorded, with pause, step and seek."""
