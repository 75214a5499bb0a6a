"""Reads a recipe from its file and from `--model` and `--set`."""

import os
from dataclasses import replace

from ampdoctor.model.errors import InputError
from ampdoctor.model.job import Job
from ampdoctor.model.recipe import FLAGS_PATH, MODEL_KEY, Entry, Recipe, flags_in
from ampdoctor.model.site import Site
from ampdoctor.runner.targets import recipe_keys as keys
from ampdoctor.runner.targets.recipe_files import entries_in
from ampdoctor.runner.targets.recipe_values import is_unset
from ampdoctor.runner.targets.texts import target_text

_MOST_LISTED = 40


def read_recipe(job: Job) -> Recipe:
    flags = flags_in(job.arguments)
    sources = {FLAGS_PATH: "".join(f"{flag} {' '.join(value.splitlines())}\n" for flag, value in flags)}
    reading = _Reading(job.target)
    home = os.path.abspath(job.target) if job.recipe.has_file else FLAGS_PATH
    if job.recipe.has_file:
        sources[home] = target_text(job)
        written = entries_in(job.target, sources[home])
        for entry in sorted(written, key=lambda entry: entry.key[0] == keys.LOADING_SECTION):
            reading.take(entry)
    for line, (flag, value) in enumerate(flags, 1):
        reading.take(_flag_entry(flag, value, Site(path=FLAGS_PATH, line=line)))
    reading.vet()
    recipe = Recipe(entries=reading.entries, sources=sources, home=home)
    recipe, on_defaults = _with_defaults(recipe, next((key for key in reading.written if key in keys.ONLY_IN_TRL), ""))
    return replace(recipe, notes=(*reading.notes, *on_defaults, *reading.on_unused()))


def _flag_entry(flag: str, value: str, site: Site) -> Entry:
    if flag == "--model":
        return Entry(key=(MODEL_KEY,), value=value, site=site)
    key, equals, setting = value.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set {value}: write KEY=VALUE, as in --set fp16=true")
    return Entry(key=(key.strip(),), value=setting, site=site)


class _Reading:
    def __init__(self, name: str) -> None:
        self._name = name
        self._unused: dict[str, str] = {}
        self.entries: dict[str, Entry] = {}
        self.written: list[str] = []
        self.notes: list[str] = []

    def take(self, entry: Entry) -> None:
        *section, key = entry.key
        name = keys.ALIASES.get(key, key)
        if not section:
            self.written.append(key)
            if name in keys.USED:
                self._use(name, entry)
            elif key != keys.LOADING_SECTION or not isinstance(entry.value, dict):
                self._pass_over(entry)
        elif section == [keys.LOADING_SECTION] and name in keys.LOADING_KEYS:
            self._use(name, entry)
        elif section[0] == keys.LOADING_SECTION or section[0] not in keys.KNOWN:
            if key in keys.DECISIVE and all(each.site != entry.site for each in self.entries.values()):
                self._unused[".".join(entry.key)] = self._place(entry)
            elif section == [keys.LOADING_SECTION]:
                self._unused[".".join(entry.key)] = ""

    def vet(self) -> None:
        for dotted, place in self._unused.items():
            section, _, key = dotted.rpartition(".")
            if place and keys.ALIASES.get(key, key) not in self.entries:
                raise InputError(f"{place}: `{key}` stands under `{section}`, and is only read at the top level")
        if MODEL_KEY not in self.entries:
            raise InputError(f"{self._name} names no model. Add `{MODEL_KEY}`, or pass --model NAME")
        four, eight = (self.entries.get(f"load_in_{bits}bit") for bits in (4, 8))
        if four and eight and four.value and eight.value:
            raise InputError(f"{self._place(eight)}: `load_in_4bit` and `load_in_8bit` exclude each other")
        if (deepspeed := self.entries.get("deepspeed")) and isinstance(deepspeed.value, str):
            self.entries["deepspeed"] = replace(deepspeed, value=self._file_named_by(deepspeed))

    def on_unused(self) -> list[str]:
        listed = [
            f"{key} (did you mean {meant}?)" if key not in keys.KNOWN and (meant := keys.nearest(key)) else key
            for key in list(self._unused)[:_MOST_LISTED]
        ]
        more = f" and {len(self._unused) - len(listed)} more" if len(self._unused) > len(listed) else ""
        return [f"these keys were not used: {', '.join(listed)}{more}"] if listed else []

    def _use(self, name: str, entry: Entry) -> None:
        earlier = self.entries.get(name)
        if is_unset(entry.value):
            if earlier and (earlier.key == entry.key or entry.site.path == FLAGS_PATH):
                del self.entries[name]
            return
        try:
            entry = replace(entry, value=keys.USED[name](entry.value))
        except ValueError as wanted:
            found = "a section" if isinstance(entry.value, dict) else f"`{str(entry.value)[:60]}`"
            raise InputError(f"{self._place(entry)}: `{entry.key[-1]}` must be {wanted}, not {found}") from None
        if earlier and earlier.site.path == entry.site.path != FLAGS_PATH and earlier.value != entry.value:
            self.notes.append(f"line {entry.site.line} overrides `{earlier.key[-1]}` of line {earlier.site.line}")
        self.entries[name] = entry

    def _pass_over(self, entry: Entry) -> None:
        key, place = entry.key[0], self._place(entry)
        if key in keys.OF_OTHER_TOOLS and not is_unset(entry.value) and entry.value is not False:
            ours = keys.OF_OTHER_TOOLS[key]
            raise InputError(f"{place}: `{key}` is not a key of TRL or TrainingArguments. Say it with `{ours}`")
        if key not in keys.KNOWN:
            meant = keys.misspelt_for(key)
            if meant or entry.site.path == FLAGS_PATH:
                meant = meant or keys.nearest(key)
                raise InputError(f"{place}: unknown key `{key}`" + (f". Did you mean `{meant}`?" if meant else ""))
        self._unused[key] = ""

    def _file_named_by(self, entry: Entry) -> str:
        named = os.path.expanduser(entry.value)
        for path in (named, os.path.join(os.path.dirname(self._name), named)):
            if os.path.isfile(path):
                return os.path.abspath(path)
        raise InputError(f"{self._place(entry)}: {entry.value}: no such file")

    def _place(self, entry: Entry) -> str:
        return f"--set {entry.key[0]}" if entry.site.path == FLAGS_PATH else f"{self._name}, line {entry.site.line}"


def _with_defaults(recipe: Recipe, trl_key: str) -> tuple[Recipe, list[str]]:
    """TRL and transformers disagree on exactly the defaults that decide the precision."""
    if not trl_key:
        told = "`dtype` is not set, so the weights load as the checkpoint has them; `trl sft` would load float32"
        return recipe, [] if "dtype" in recipe.entries else [told]
    wanted = {"dtype": "float32", "bf16": not recipe.get("fp16"), "learning_rate": 2e-5}
    if "activation_checkpointing" not in recipe.entries:
        wanted["gradient_checkpointing"] = True
    defaults = {name: value for name, value in wanted.items() if name not in recipe.entries}
    listed = ", ".join(f"{name}: {str(value).lower()}" for name, value in defaults.items() if value)
    told = f"`{trl_key}` is a key of TRL's, so its defaults were used: {listed}"
    return replace(recipe, defaults=defaults), [told] if listed else []
