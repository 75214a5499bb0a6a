"""Arguments that are the top-level keys of a JSON or YAML file."""

from pathlib import Path

from ampdoctor.fixes import configs
from ampdoctor.fixes.draft import Draft
from ampdoctor.fixes.errors import NoSafeEdit
from ampdoctor.fixes.values.wanted import Wanted
from ampdoctor.model.intents import SetArgument


def as_setting(intent: SetArgument, holder: str) -> object:
    setting = Wanted.parse(intent.value).setting
    if setting is configs.MISSING:
        raise NoSafeEdit(f"`{intent.name}` has to be `{intent.value}`, which is code that {holder} cannot hold")
    return setting


def set_in_recipe(draft: Draft, path: Path, intent: SetArgument) -> None:
    setting = as_setting(intent, draft.originals.name(path))
    names = (intent.name, *intent.aliases)
    name = next((name for name in names if configs.look_up(draft, path, (name,)) is not configs.MISSING), intent.name)
    configs.set_key(draft, path, (name,), setting)
