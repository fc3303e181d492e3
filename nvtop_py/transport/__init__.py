"""Where messages come from: a local collector, ssh, Slurm, a socket or a recording."""
