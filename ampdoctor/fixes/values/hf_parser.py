"""Arguments that HfArgumentParser or TrlParser read from the command line or from a file."""

import json

import libcst as cst

from ampdoctor.fixes.errors import NoSafeEdit
from ampdoctor.fixes.python.layout import keyword_argument, positional_arguments
from ampdoctor.fixes.python.source import Source, last_name
from ampdoctor.fixes.values.options import appended
from ampdoctor.fixes.values.recipes import as_setting, set_in_recipe
from ampdoctor.fixes.values.records import Code
from ampdoctor.fixes.values.tracer import Tracer
from ampdoctor.model.intents import SetArgument

_FILE_PARSERS = {"parse_json_file", "parse_yaml_file"}
PARSERS = {"parse_args_into_dataclasses", "parse_args_and_config", *_FILE_PARSERS}
_TRUE, _FALSE = {"yes", "true", "t", "y", "1"}, {"no", "false", "f", "n", "0"}


def set_parsed(tracer: Tracer, source: Source, call: cst.Call, intent: SetArgument) -> None:
    draft, method = tracer.project.draft, last_name(call.func)
    keyword = keyword_argument(call, "json_file", "yaml_file", "args")
    given = keyword.value if keyword else next(iter(positional_arguments(call)), None)
    if method in _FILE_PARSERS:
        path = tracer.config_path(Code(source, given)) if given else None
        if path is None:
            raise NoSafeEdit(f"it is not clear which JSON or YAML file {source.where(call)} reads")
        set_in_recipe(draft, path, intent)
        return
    if given and source.cut(given).string not in {"None", "sys.argv[1:]"}:
        raise NoSafeEdit(f"{source.where(call)} parses a list of its own, and not the command line")

    setting, arguments = as_setting(intent, "a flag"), draft.arguments
    flagged = _with_flag_replaced(arguments, (intent.name, *intent.aliases), setting)
    if flagged is not None:
        draft.arguments = flagged
    elif method == "parse_args_and_config" and "--config" in arguments[:-1]:
        set_in_recipe(draft, draft.originals.resolve(arguments[arguments.index("--config") + 1]), intent)
    else:
        draft.arguments = appended(arguments, f"--{intent.name}", _text(setting))


def _text(setting: object) -> str:
    if setting is None or isinstance(setting, list):
        raise NoSafeEdit(f"{setting} cannot be passed as the value of a flag")
    return json.dumps(setting) if isinstance(setting, dict) else str(setting)


def _with_flag_replaced(arguments: tuple[str, ...], names: tuple[str, ...], setting: object) -> tuple[str, ...] | None:
    """Changes the last mention, which is the one that counts. None if there is none."""
    for index, word in reversed(list(enumerate(arguments))):
        flag, equals, value = word.partition("=")
        name = flag[2:].replace("-", "_") if flag.startswith("--") else ""
        negated = name not in names and name.removeprefix("no_") in names
        if name not in names and not negated:
            continue
        end = index + 1
        if not equals and not negated and end < len(arguments) and not arguments[end].startswith("--"):
            value, end = arguments[end], end + 1
        old = "false" if negated else (value or "true").lower()
        if isinstance(setting, bool) and old in (_TRUE if setting else _FALSE):
            return arguments
        if negated:
            flag = f"--{name.removeprefix('no_')}"
        new = [f"{flag}={_text(setting)}"] if equals else [flag, _text(setting)]
        return (*arguments[:index], *new, *arguments[end:])
    return None
