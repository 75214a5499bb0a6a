"""The command that runs a target."""

from pathlib import Path

from ampdoctor.model.job import Job


def command_for(job: Job, scratch: Path) -> tuple[str, ...]:
    return job.python, "--", job.target
