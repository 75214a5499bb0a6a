"""Reads the event files of a run while they grow."""

from pathlib import Path

from ampdoctor.model.events import Event, decode_event
from ampdoctor.model.process import Progress
from ampdoctor.model.trace import Trace


class EventReader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets: dict[Path, int] = {}
        self._events: dict[Path, list[Event]] = {}
        self.progress = Progress()

    def catch_up(self) -> None:
        for path in sorted(self._folder.glob("*.jsonl")):
            with path.open("rb") as file:
                file.seek(self._offsets.get(path, 0))
                # The last line may be unfinished, for now or for good.
                whole, newline, _ = file.read().rpartition(b"\n")
            self._offsets[path] = self._offsets.get(path, 0) + len(whole) + len(newline)
            for line in whole.splitlines():
                if (event := decode_event(line.decode())) is not None:
                    self._events.setdefault(path, []).append(event)
                    if isinstance(event, Progress):
                        self.progress = event

    def traces(self) -> list[Trace]:
        self.catch_up()
        return [Trace.from_events(events) for events in self._events.values()]


def telling_trace(traces: list[Trace]) -> Trace:
    """A script may start other Python processes, and may do its training in one of them."""

    def rank(trace: Trace) -> tuple[bool, bool, bool, float, int]:
        halted = trace.stopped is not None and trace.stopped.why in ("probe-fault", "cannot-run")
        trained = bool(trace.progress.backwards or trace.parameters)
        crash_time = trace.crash.time if trace.crash else 0
        return halted, trained, trace.crash is not None, -crash_time, len(trace.sources)

    return max(traces, key=rank, default=Trace.from_events([]))
