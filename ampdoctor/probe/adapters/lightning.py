"""Lightning: the precision that a Trainer or Fabric was given, which it may then replace."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ampdoctor.model.training import Request
from ampdoctor.probe import sites
from ampdoctor.probe.patching import wrap

if TYPE_CHECKING:
    from ampdoctor.probe.session import Session


def _follow(class_name: str, session: Session, module: ModuleType) -> None:
    @wrap(getattr(module, class_name), "__init__")
    def _(init: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
        with session.shielded():
            name = str(kwargs.get("precision") or "32-true")
            clip = kwargs.get("gradient_clip_val")
            request = Request(
                framework="lightning",
                precision="bfloat16" if name.startswith("bf16") else "float16" if name.startswith("16") else None,
                site=sites.caller().site,
                argument="precision",
                settings={"precision": name, "gradient_clip_val": clip if isinstance(clip, int | float) else None},
            )
            session.journal.write(request)
        init(runner, *args, **kwargs)

    @wrap(getattr(module, class_name), "fit")
    def _(fit: Callable[..., Any], runner: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        # Lightning calls `training_step`, so the whole model is never seen to run.
        with session.shielded():
            session.models.add(model)
        return fit(runner, model, *args, **kwargs)


HOOKS = {
    "lightning.pytorch.trainer.trainer": partial(_follow, "Trainer"),
    "pytorch_lightning.trainer.trainer": partial(_follow, "Trainer"),
    "lightning.fabric.fabric": partial(_follow, "Fabric"),
    "lightning_fabric.fabric": partial(_follow, "Fabric"),
}
