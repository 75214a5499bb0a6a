"""Shows a check while it runs, and prints its report."""

import sys
from typing import Any

import click

from ampdoctor.cli.outputs import append_job_summary, plan_outputs
from ampdoctor.cli.progress import ProgressLine
from ampdoctor.model.job import Job
from ampdoctor.model.process import Progress
from ampdoctor.model.report import Report
from ampdoctor.report.check_text import opening_lines, report_lines
from ampdoctor.report.formats import FORMATS
from ampdoctor.report.styled import show, width_of
from ampdoctor.workflows.check import Observer

OUTPUT_PARAMETERS: list[click.Parameter] = [
    click.Option(
        ["--format"],
        type=click.Choice(list(FORMATS)),
        metavar="FORMAT",
        help=f"One of {', '.join(FORMATS)}. By default text, or what the suffix of --output implies.",
    ),
    click.Option(
        ["-o", "--output"],
        type=click.Path(readable=False),
        multiple=True,
        metavar="[FORMAT=]FILE",
        help="Write the report to a file, and show the text. Repeat it for several formats.",
    ),
    click.Option(["-v", "--verbose"], is_flag=True, help="Add the table of dtypes by tensor."),
]


class Presenter(Observer):
    def __init__(self, given: dict[str, Any]) -> None:
        # A script's argument may be `--config=FILE`.
        words = filter(None, (given.get("target"), given.get("data"), *given.get("arguments", ())))
        inputs = [path for word in words for path in (word, word.partition("=")[2])]
        self._format, self._files = plan_outputs(given["format"], given["output"], inputs)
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
        try:
            self._print(report)
        finally:
            # Also when a pipe, as to `head`, has closed.
            self._write_files(report)

    def _print(self, report: Report) -> None:
        if self._format == "text":
            lines = report_lines(report, width_of(self._stream), verbose=self._verbose)
            show(lines[self._lines_shown :], self._stream)
            self._stream.flush()
        else:
            # As bytes, since the formats are UTF-8 in any locale.
            click.echo(FORMATS[self._format](report, self._verbose).encode(), nl=False)
        if self._prints_patch:
            click.echo(report.patch, nl=False)

    def _write_files(self, report: Report) -> None:
        for file in self._files:
            file.write(FORMATS[file.format](report, self._verbose))
        if "github" in (self._format, *(file.format for file in self._files)):
            append_job_summary(FORMATS["markdown"](report, self._verbose))
