"""An installation, as text for a bug report and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby
from typing import Any

from ampdoctor import __version__
from ampdoctor.model.gpus import GIB
from ampdoctor.model.installation import Installation, InstalledGpu
from ampdoctor.report.check_json import SCHEMA
from ampdoctor.report.styled import Line, paragraph

_NEEDED = ("torch", "transformers", "peft", "bitsandbytes")


def installation_json(installation: Installation) -> dict[str, Any]:
    gpus = [{**asdict(gpu), "supports": gpu.supports} for gpu in installation.gpus]
    return {"schema": SCHEMA, "ampdoctor": __version__, **asdict(installation), "gpus": gpus}


def installation_lines(installation: Installation, width: int) -> list[Line]:
    rows = [(name, text) for name, text in _rows(installation) if text]
    indent = max(len(name) for name, _ in rows) + 2
    return [
        line
        for name, text in rows
        for line in paragraph(text, width, lead=[(name.ljust(indent), "dim")], indent=indent)
    ]


def _rows(installation: Installation) -> Iterator[tuple[str, str]]:
    yield from (("ampdoctor", __version__), ("plug-ins", ", ".join(installation.plug_ins)))
    yield from (("python", installation.python), ("system", installation.system))
    if installation.python:
        yield from {**dict.fromkeys(_NEEDED, "not installed"), **installation.versions}.items()
    yield from (("torch build", installation.build), ("NVIDIA driver", installation.driver))
    for gpu, alike in groupby(enumerate(installation.gpus), key=lambda numbered: numbered[1]):
        first, *others = (number for number, _ in alike)
        yield f"GPUs {first}-{others[-1]}" if others else f"GPU {first}", _described(gpu)
    if not installation.gpus and not installation.problem:
        yield "GPU", "torch sees none, so `ampdoctor check` emulates one"
    yield "environment", "\n".join(f"{name}={value}" for name, value in installation.variables.items())
    yield "problem", installation.problem


def _described(gpu: InstalledGpu) -> str:
    memory = f"{gpu.memory / GIB:.0f} GiB" if gpu.memory else None
    capability = gpu.capability and "compute capability {}.{}".format(*gpu.capability)
    rows = [", ".join(filter(None, (gpu.name, memory, capability)))]
    for word, wanted in (("has", True), ("lacks", False)):
        if features := [feature for feature, has in gpu.supports.items() if has is wanted]:
            rows.append(f"{word}: {', '.join(features)}")
    return "\n".join(rows)
