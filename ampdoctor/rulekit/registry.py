"""Finds the rules."""

import importlib
import os
from collections.abc import Iterator
from functools import cache

from ampdoctor.model.errors import InputError
from ampdoctor.rulekit.rule import Rule


@cache
def all_rules() -> tuple[Rule, ...]:
    rules = tuple(_rules_in("ampdoctor.rules"))
    if not rules:
        raise RuntimeError("no rules were found: this installation of ampdoctor is incomplete")
    return rules


def rule_named(name: str) -> Rule:
    by_name = {rule.name: rule for rule in all_rules()}
    if name not in by_name:
        import difflib

        close = difflib.get_close_matches(name, by_name, n=1) or [known for known in by_name if name in known]
        hint = f"did you mean {close[0]}?" if close else "`ampdoctor rules` lists them"
        raise InputError(f"there is no rule named {name!r}; {hint}")
    return by_name[name]


def _rules_in(package: str) -> Iterator[Rule]:
    """Each file in each family's folder defines `rule`."""
    for root in importlib.import_module(package).__path__:
        for family in sorted(os.listdir(root)):
            folder = os.path.join(root, family)
            if family.startswith(("_", ".")) or not os.path.isdir(folder):
                continue
            for file in sorted(os.listdir(folder)):
                if file.endswith(".py") and not file.startswith(("_", ".")):
                    rule: Rule = importlib.import_module(f"{package}.{family}.{file[:-3]}").rule
                    rule.family = family
                    yield rule
