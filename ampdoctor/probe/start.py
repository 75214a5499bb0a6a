"""Sets the probe up in a process that has not run the script yet."""

import json
import os
import sys
from types import ModuleType

from ampdoctor.model.events import from_plain
from ampdoctor.model.gpus import GPUS
from ampdoctor.model.plan import PLAN_VARIABLE, Plan
from ampdoctor.probe import emulate, guard, quick_imports, ranks, sites
from ampdoctor.probe.endings import Endings
from ampdoctor.probe.imports import follow_until_torch, when_imported
from ampdoctor.probe.journal import EventFile, Journal
from ampdoctor.probe.messages import record_warnings


def start() -> None:
    plan: Plan = from_plain(Plan, json.loads(os.environ[PLAN_VARIABLE]))
    journal = Journal(EventFile(os.path.join(plan.scratch, "events")), ranks.leave)
    try:
        _install(plan, journal)
    except Exception as error:
        journal.fault(error)


def _install(plan: Plan, journal: Journal) -> None:
    ranks.claim_launched_rank()
    sites.claim_for_user(plan.script)
    follow_until_torch(sites.LIBRARIES - {"torch"})
    guard.install(plan.scratch, listener=journal)
    for path, source in plan.overlays.items():
        guard.overlay(path, source)
    if plan.emulate:
        emulate.install(GPUS[plan.emulate], listener=journal, count=plan.gpu_count)
    emulate.install_downsizing(shrink=plan.shrink, random_weights=plan.random_weights, listener=journal)
    endings = Endings(plan, journal)
    endings.install()
    record_warnings(journal)

    def attach(_: ModuleType) -> None:
        try:
            from ampdoctor.probe.ops.repeated_casts import follow_repeated_casts
            from ampdoctor.probe.session import Session

            session = Session(plan, journal, endings)
            session.attach()
            follow_repeated_casts(session)
        except Exception as error:
            version = getattr(sys.modules["torch"], "__version__", "?")
            journal.fault(
                RuntimeError(f"could not attach to torch {version}: {error!r}").with_traceback(error.__traceback__)
            )

    when_imported("torch", attach)
    quick_imports.install()
