"""peft: where adapters are added or loaded."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ampdoctor.model.training import Milestone
from ampdoctor.probe import sites
from ampdoctor.probe.patching import wrap

if TYPE_CHECKING:
    from ampdoctor.probe.session import Session


def _follow_injection(session: Session, module: ModuleType) -> None:
    @wrap(module.BaseTuner, "inject_adapter")
    def _(inject: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with session.shielded():
            caller = sites.caller()
            loading = caller.call in ("from_pretrained", "load_adapter")
            direct = loading or caller.call == "get_peft_model"
            kind: Any = "adapters-loaded" if loading else "adapters-added"
            session.journal.write_once(Milestone(kind=kind, site=caller.site, direct=direct))
        return inject(*args, **kwargs)


HOOKS = {"peft.tuners.tuners_utils": _follow_injection}
