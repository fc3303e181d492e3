"""Where a job's time goes, and the findings that are a large part of it."""
