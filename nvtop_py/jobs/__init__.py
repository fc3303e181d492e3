"""Which processes belong together as a job."""
