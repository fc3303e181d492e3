"""A whole run, summed up for reports."""
