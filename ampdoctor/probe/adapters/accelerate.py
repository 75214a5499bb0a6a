"""accelerate: the precision that an Accelerator was given."""

from __future__ import annotations

import os
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ampdoctor.model.training import Request
from ampdoctor.probe import sites
from ampdoctor.probe.patching import wrap

if TYPE_CHECKING:
    from ampdoctor.probe.session import Session

_PRECISIONS = {"fp16": "float16", "bf16": "bfloat16"}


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
                settings={"mixed_precision": name, "from_launcher": asked is None},
            )
            session.journal.write(request)
        init(accelerator, *args, **kwargs)


HOOKS = {"accelerate.accelerator": _follow_accelerator}
