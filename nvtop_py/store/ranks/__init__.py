"""The history of ranks. It is kept by job, since a job spans nodes."""
