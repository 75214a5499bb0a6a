"""Finds the script in a launcher's command line."""

from ampdoctor.model.job import Job


def with_launcher(job: Job) -> Job:
    return job
