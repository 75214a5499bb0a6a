"""Sets a recipe's key among the `--set` flags."""

import json

from ruamel.yaml import YAML

from ampdoctor.fixes.draft import Draft
from ampdoctor.model.recipe import flags_in


def set_flag(draft: Draft, key: tuple[str, ...], value: object) -> None:
    flags = flags_in(draft.arguments)
    name, *inner = key
    matching = [at for at, (flag, given) in enumerate(flags) if flag == "--set" and given.split("=")[0].strip() == name]
    at = matching[-1] if matching else len(flags)
    if inner:
        section = YAML(typ="safe", pure=True).load(flags[at][1].partition("=")[2]) if matching else None
        value = {**(section or {}), inner[0]: value}
    flags[at : at + 1] = [("--set", f"{name}={value if isinstance(value, str) else json.dumps(value)}")]
    draft.arguments = tuple(word for flag in flags for word in flag)
