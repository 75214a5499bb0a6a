"""What the probe knows about each library, attached when the script imports it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING

from ampdoctor.probe.adapters import accelerate, deepspeed, lightning, multiprocessing, peft, transformers
from ampdoctor.probe.imports import when_imported

if TYPE_CHECKING:
    from ampdoctor.probe.session import Session


def attach_adapters(session: Session) -> None:
    for adapter in (accelerate, deepspeed, lightning, multiprocessing, peft, transformers):
        for module, attach in adapter.HOOKS.items():
            when_imported(module, partial(_attach, session, attach))


def _attach(session: Session, attach: Callable[[Session, ModuleType], None], module: ModuleType) -> None:
    with session.shielded():
        attach(session, module)
