"""Shows a check while it runs, and prints its report."""

import json
import sys
from typing import Any

import click

from ampdoctor.cli.progress import ProgressLine
from ampdoctor.model.job import Job
from ampdoctor.model.process import Progress
from ampdoctor.model.report import Report
from ampdoctor.report.check_json import report_json
from ampdoctor.report.check_text import opening_lines, report_lines
from ampdoctor.report.styled import show, width_of
from ampdoctor.workflows.check import Observer

OUTPUT_PARAMETERS: list[click.Parameter] = [
    click.Option(["--format"], type=click.Choice(["text", "json"]), default="text", show_default=True),
    click.Option(["-v", "--verbose"], is_flag=True, help="Add the table of dtypes by tensor."),
]


class Presenter(Observer):
    def __init__(self, given: dict[str, Any]) -> None:
        self._format: str = given["format"]
        self._verbose: bool = given["verbose"]
        self._prints_patch = bool(given.get("diff")) and self._format == "text"
        self._stream = sys.stderr if self._prints_patch else sys.stdout
        self._progress = ProgressLine()
        self._lines_shown = 0

    def __enter__(self) -> "Presenter":
        return self

    def __exit__(self, *error: object) -> None:
        self._progress.clear()

    def progress(self, activity: str, job: Job, progress: Progress) -> None:
        self._progress.show(activity, job, progress)

    def diagnosed(self, report: Report) -> None:
        self._progress.clear()
        if self._format == "text":
            lines = opening_lines(report, width_of(self._stream))
            show(lines, self._stream)
            self._stream.flush()
            self._lines_shown = len(lines)

    def present(self, report: Report) -> None:
        self._progress.clear()
        if self._format == "json":
            click.echo(json.dumps(report_json(report, verbose=self._verbose), indent=2))
            return
        show(report_lines(report, width_of(self._stream), verbose=self._verbose)[self._lines_shown :], self._stream)
        if self._prints_patch:
            click.echo(report.patch, nl=False)
