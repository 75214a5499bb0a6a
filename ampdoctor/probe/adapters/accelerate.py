"""accelerate: the precision that an Accelerator was given, and the one that its launcher asked for."""

from __future__ import annotations

import os
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ampdoctor.model.training import Request
from ampdoctor.probe import sites
from ampdoctor.probe.adapters.config_files import record_config_file
from ampdoctor.probe.patching import wrap

if TYPE_CHECKING:
    from ampdoctor.probe.session import Session

_PRECISIONS = {"fp16": "float16", "bf16": "bfloat16"}
_CONFIG_VARIABLE = "AMPDOCTOR_ACCELERATE_CONFIG"
# Read before the script runs, as transformers 4 sets this variable itself.
_LAUNCHER_ASKED = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()


def _follow_accelerator(session: Session, module: ModuleType) -> None:
    @wrap(module.Accelerator, "__init__")
    def _(init: Callable[..., None], accelerator: Any, *args: Any, **kwargs: Any) -> None:
        with session.shielded():
            asked = args[2] if len(args) > 2 else kwargs.get("mixed_precision")
            name = str(asked or os.environ.get("ACCELERATE_MIXED_PRECISION", "no")).lower()
            request = Request(
                framework="accelerate",
                precision=_PRECISIONS.get(name),
                site=sites.caller().site,
                argument="mixed_precision",
                settings={
                    "mixed_precision": name,
                    "from_launcher": asked is None,
                    "launcher_precision": _PRECISIONS.get(_LAUNCHER_ASKED),
                    "config": record_config_file(session.journal, os.environ.get(_CONFIG_VARIABLE)),
                },
            )
            session.journal.write(request)
        init(accelerator, *args, **kwargs)


def _follow_launcher(session: Session, module: ModuleType) -> None:
    """The launcher passes its config on to the ranks as variables, without the name of the file."""

    @wrap(module, "load_config_from_file")
    def _(load: Callable[..., Any], config_file: str | None) -> Any:
        os.environ[_CONFIG_VARIABLE] = os.path.abspath(config_file or module.default_config_file)
        return load(config_file)


HOOKS = {"accelerate.accelerator": _follow_accelerator, "accelerate.commands.config.config_args": _follow_launcher}
