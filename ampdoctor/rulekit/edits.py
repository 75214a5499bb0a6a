"""Attaches edits to fixes. Each builder gives None where the line is unknown, and the fix then stays advice."""

from dataclasses import replace

from ampdoctor.model import intents
from ampdoctor.model.finding import Fix
from ampdoctor.model.intents import CallAt, Intent
from ampdoctor.model.site import Site


def edited(fix: Fix, *wanted: Intent | None) -> Fix:
    known = tuple(intent for intent in wanted if intent is not None)
    return replace(fix, intents=known) if len(known) == len(wanted) else fix


def set_argument(
    site: Site | None,
    name: str,
    value: str,
    *,
    of: tuple[str, ...] = (),
    aliases: tuple[str, ...] = (),
    position: int | None = None,
) -> Intent | None:
    return site and intents.SetArgument(CallAt(site, of), name, value, aliases, position)


def rewrite(site: Site | None, template: str, *, of: tuple[str, ...]) -> Intent | None:
    return site and intents.RewriteCall(CallAt(site, of), template)


def insert_after(site: Site | None, template: str, *imports: str) -> Intent | None:
    return site and intents.InsertStatements(site, template, imports=imports)


def insert_before(site: Site | None, template: str) -> Intent | None:
    return site and intents.InsertStatements(site, template, before=True)


def remove(site: Site | None, *, of: tuple[str, ...]) -> Intent | None:
    return site and intents.RemoveStatement(CallAt(site, of))


def move(site: Site | None, *, after: Site | None) -> Intent | None:
    return site and after and intents.MoveStatement(site, after)


def wrap(site: Site | None, context: str) -> Intent | None:
    return site and intents.WrapStatement(site, context)


def unwrap(site: Site | None) -> Intent | None:
    return site and intents.UnwrapBlock(site)


def decorate(site: Site | None, decorator: str) -> Intent | None:
    return site and intents.AddDecorator(site, decorator)
