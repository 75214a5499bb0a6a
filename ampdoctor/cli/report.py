"""`ampdoctor report`."""

import sys
from typing import Any

import click

from ampdoctor.cli.presenting import OUTPUT_PARAMETERS, Presenter
from ampdoctor.cli.settings import SETTING_PARAMETERS, settings_for
from ampdoctor.model.options import Options
from ampdoctor.runner.saved_traces import load
from ampdoctor.workflows.recorded import judge_recorded


@click.command("report", params=[*SETTING_PARAMETERS, *OUTPUT_PARAMETERS])
@click.argument("folder", metavar="DIR", type=click.Path(readable=False))
def command(**given: Any) -> None:
    """Merge and judge the traces that `check --save-trace DIR` kept.

    Exits as `check` does.
    """
    job, run = load(given["folder"])
    _, options = settings_for(job.target, given).applied_to(job, Options())
    with Presenter(given) as presenter:
        report = judge_recorded(job, run, options)
        presenter.present(report)
    sys.exit(report.verdict.exit_code)
