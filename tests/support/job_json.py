"""A job's row as `status --json` has it."""

from msgspec import to_builtins

from nvtop_py.jobs.rows import job_figures


def job_json(job):
    return to_builtins(job_figures(job, detailed=True))
