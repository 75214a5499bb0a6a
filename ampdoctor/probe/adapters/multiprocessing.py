"""torch.multiprocessing: a spawned rank hands its error to its parent as text, and no exception hook sees it."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ampdoctor.probe.patching import wrap

if TYPE_CHECKING:
    from ampdoctor.probe.session import Session


def _follow_spawn(session: Session, module: ModuleType) -> None:
    @wrap(module, "_wrap")
    def _(run: Callable[..., None], function: Callable[..., Any], *args: Any) -> None:
        def reporting(*arguments: Any) -> None:
            try:
                function(*arguments)
            except Exception as error:
                session.endings.crashed(error)
                raise

        run(reporting, *args)


HOOKS = {"torch.multiprocessing.spawn": _follow_spawn}
