from ampdoctor.model.errors import RaisedError
from ampdoctor.model.process import Complete, Crash, Environment, Stopped
from ampdoctor.model.trace import Trace
from ampdoctor.runner.ranks import Gathering

CRASH = Crash(error=RaisedError(type="ValueError", message="no"))
TRAINED = Stopped(why="trained")


def is_over(*events_by_rank):
    places = [Environment(rank=rank, world_size=2, ranks_here=2) for rank in (0, 1)]
    traces = [Trace.from_events([place, *events]) for place, events in zip(places, events_by_rank, strict=False)]
    return Gathering().is_over(traces)


def test_ranks_are_ended_once_every_one_has_written_its_facts():
    assert is_over([TRAINED], [TRAINED])
    assert is_over([CRASH, Complete()], [CRASH, Complete()])
    assert not is_over([CRASH, Complete()], [CRASH])
    assert not is_over([TRAINED], [])
    assert not is_over([TRAINED])
