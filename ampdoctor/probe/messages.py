"""Records warnings, and log lines at that level."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

from ampdoctor.model.process import Warned
from ampdoctor.probe import sites
from ampdoctor.probe.journal import Journal
from ampdoctor.probe.patching import wrap

_MOST_MESSAGES = 100
_LONGEST_MESSAGE = 600


def record_warnings(journal: Journal) -> None:
    seen: set[str] = set()

    def record(message: str) -> None:
        message = message[:_LONGEST_MESSAGE]
        if len(seen) < _MOST_MESSAGES:
            seen.add(message)
            caller = sites.caller()
            journal.write_once(Warned(message=message, site=caller.site, direct=caller.direct))

    # A script may replace `showwarning`, but every shown warning passes through this.
    @wrap(warnings, "_showwarnmsg")
    def _(show: Callable[..., None], warning: warnings.WarningMessage) -> None:
        record(str(warning.message))
        show(warning)

    @wrap(logging.Logger, "callHandlers")
    def _(call: Callable[..., None], logger: logging.Logger, entry: Any) -> None:
        if entry.levelno >= logging.WARNING and isinstance(entry.msg, str):
            try:
                message = entry.getMessage()
            except (TypeError, ValueError, KeyError):
                message = entry.msg
            record(message)
        call(logger, entry)
