"""The rules' manual, as Markdown and as a list for the terminal."""

from collections.abc import Sequence
from itertools import groupby

from ampdoctor.report.findings import SEVERITY_STYLES
from ampdoctor.report.styled import Line, paragraph
from ampdoctor.rulekit.rule import Rule


def commands_of(rule: Rule) -> list[str]:
    return [name for name, serves in (("check", rule.trace_checks), ("explain", rule.reads_pastes)) if serves]


def rule_page(rule: Rule) -> str:
    text, heading, sources = (rule.page or "").strip().partition("## Sources")
    commands = " and ".join(f"`{name}`" for name in commands_of(rule))
    parts = [f"# {rule.name}", f"Severity: {rule.severity.value}. Reported by {commands}.", text.strip()]
    if rule.avoid:
        parts += ["## What to avoid", "\n".join(f"- {advice[:1].upper()}{advice[1:]}" for advice in rule.avoid)]
    return "\n\n".join(filter(None, [*parts, heading + sources])) + "\n"


def rule_list(rules: Sequence[Rule], width: int) -> list[Line]:
    lines: list[Line] = []
    for family, members in groupby(rules, key=lambda rule: rule.family):
        lines.append([(family, "bold underline")])
        for rule in members:
            lines.append([(f"  {rule.name}", "bold"), (f"  {rule.severity.value}", SEVERITY_STYLES[rule.severity])])
            lines += paragraph(rule.summary, width, indent=6)
        lines.append([])
    return [*lines, [("`ampdoctor rules NAME` prints a rule's page.", "dim")]]
