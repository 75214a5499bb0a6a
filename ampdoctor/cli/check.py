"""`ampdoctor check`."""

import json
import sys

import click

from ampdoctor.cli.progress import ProgressLine
from ampdoctor.model.errors import InputError
from ampdoctor.model.finding import Severity
from ampdoctor.model.gpus import GPUS
from ampdoctor.model.job import DEFAULT_TIMEOUT, Job
from ampdoctor.model.plan import Device, Plan
from ampdoctor.report.check_json import report_json
from ampdoctor.report.check_text import report_lines
from ampdoctor.report.styled import show, width_of
from ampdoctor.workflows.check import check


class CheckCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            hint = f"To pass it to the script, put it after `--`: ampdoctor check train.py -- {error.option_name} ..."
            raise InputError(f"{error.format_message().rstrip('.')}. {hint}".replace("?.", "?")) from None


@click.command("check", cls=CheckCommand)
@click.argument("target", type=click.Path(readable=False))
@click.argument("arguments", nargs=-1, metavar="[-- SCRIPT ARGUMENTS]")
@click.option(
    "--device",
    type=click.Choice(["auto", "cuda", "cpu"]),
    default="auto",
    show_default=True,
    help="Where to run. With no GPU, auto emulates an A100, and cpu runs the script as it is.",
)
@click.option(
    "--emulate",
    "gpus",
    type=click.Choice(list(GPUS), case_sensitive=False),
    multiple=True,
    metavar="GPU",
    help=f"Run on the CPU as if this GPU were there: {', '.join(GPUS)}. Repeat it to compare GPUs.",
)
@click.option("--shrink", is_flag=True, help="Use two layers, a batch of one and little accumulation.")
@click.option("--random-weights", is_flag=True, help="Build transformers models without downloading their weights.")
@click.option("--steps", type=click.IntRange(min=1), default=2, show_default=True, help="Updates to wait for.")
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    default=DEFAULT_TIMEOUT,
    show_default=True,
    metavar="SECONDS",
    help="The longest that one run of the script may take.",
)
@click.option("--python", default=sys.executable, metavar="PATH", help="Run the script with this interpreter.")
@click.option("--no-reference", is_flag=True, help="Do not replay a batch in fp32.")
@click.option(
    "--fail-on",
    type=click.Choice([severity.value for severity in Severity]),
    default="error",
    show_default=True,
    help="The least severity that fails the check.",
)
@click.option("--format", "output_format", type=click.Choice(["text", "json"]), default="text", show_default=True)
@click.option("-v", "--verbose", is_flag=True, help="Add the table of dtypes by tensor.")
def command(
    target: str,
    arguments: tuple[str, ...],
    device: Device,
    gpus: tuple[str, ...],
    shrink: bool,
    random_weights: bool,
    steps: int,
    timeout: float,
    python: str,
    no_reference: bool,
    fail_on: str,
    output_format: str,
    verbose: bool,
) -> None:
    """Run a training script for a few real steps, and name what breaks its precision.

    Exits 0 if it trained, 1 on a finding, 2 on wrong usage, and 3 if the run was inconclusive.
    """
    if gpus and device != "auto":
        raise InputError(f"--emulate and --device {device} exclude each other")
    plan = Plan(steps=steps, device=device, shrink=shrink, random_weights=random_weights, reference=not no_reference)
    job = Job(target=target, arguments=arguments, python=python, timeout=timeout, plan=plan)
    with ProgressLine() as progress:
        report = check(job, gpus=gpus, fail_on=Severity(fail_on), on_progress=progress)
    if output_format == "json":
        click.echo(json.dumps(report_json(report, verbose=verbose), indent=2))
    else:
        show(report_lines(report, width_of(sys.stdout), verbose=verbose), sys.stdout)
    sys.exit(report.verdict.exit_code)
