"""Where each process is and what holds it up, found out without changing or pausing it."""
