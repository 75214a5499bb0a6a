"""Keeps a checked script from changing the user's files, starting a tracker run or pushing to the Hub.

The script writes to a copy-on-write view that all processes of the run share. Nothing is ever written back, so there
is nothing to restore, however the run ends. docs/side-effects.md has the limits.
"""

import os
import sys

from ampdoctor.probe.guard import (
    backstop,
    caches,
    commands,
    files,
    hub,
    importing,
    main_script,
    native,
    quirks,
    store,
    trackers,
    view,
)
from ampdoctor.probe.guard.notices import Listener, Notices

__all__ = ["Listener", "install", "overlay"]


def install(scratch: str, *, listener: Listener) -> None:
    """Call once in each Python process of the run, before the script starts. The guard cannot be taken off again."""
    store.attach(os.path.realpath(scratch))
    caches.remember_project()
    os.environ["TMPDIR"] = store.folder("tmp")
    if "tempfile" in sys.modules:
        vars(sys.modules["tempfile"])["tempdir"] = None
    backstop.engage()
    files.install()
    importing.install()
    main_script.install()
    commands.install()
    native.install()
    quirks.install()
    caches.install()
    notices = Notices(listener)
    trackers.install(notices)
    hub.install(notices)


def overlay(path: str, source: str) -> None:
    """Make the run see the content of `source` at `path`, which may be the main script.

    Only the run's first call for a path has an effect.
    """
    with store.locked():
        if store.is_first(f"overlay {view.locate(path).virtual}"):
            view.substitute(path, source)
            importing.forget_bytecode(path)
