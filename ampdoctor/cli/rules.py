"""`ampdoctor rules`."""

import json
import sys

import click

from ampdoctor.report.check_json import SCHEMA
from ampdoctor.report.rule_pages import commands_of, rule_list, rule_page, rules_manual
from ampdoctor.report.styled import show, width_of
from ampdoctor.rulekit.registry import all_rules, rule_named


def complete_rule(ctx: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    """For the shell. It completes the last name of a list with commas."""
    done, comma, begun = typed.rpartition(",")
    return [done + comma + rule.name for rule in all_rules() if rule.name.startswith(begun)]


@click.command("rules")
@click.argument("name", required=False, shell_complete=complete_rule)
@click.option(
    "--format", "output_format", type=click.Choice(["text", "json", "markdown"]), default="text", show_default=True
)
def command(name: str | None, output_format: str) -> None:
    """List the rules, or print the page of one."""
    rules = [rule_named(name)] if name else all_rules()
    if output_format == "json":
        described = [
            {
                "name": rule.name,
                "family": rule.family,
                "severity": rule.severity.value,
                "commands": commands_of(rule),
                "summary": rule.summary,
                "page": rule_page(rule),
            }
            for rule in rules
        ]
        click.echo(json.dumps({"schema": SCHEMA, "rules": described}, indent=2))
    elif output_format == "markdown":
        click.echo(rule_page(rules[0]) if name else rules_manual(rules), nl=False)
    elif not name:
        show(rule_list(rules, width_of(sys.stdout)), sys.stdout)
    elif sys.stdout.isatty():
        from rich.console import Console
        from rich.markdown import Markdown

        Console(width=width_of(sys.stdout)).print(Markdown(rule_page(rules[0])))
    else:
        click.echo(rule_page(rules[0]), nl=False)
