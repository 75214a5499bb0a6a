"""Joins the probe's parts to torch."""

import contextlib
import os
import weakref
from collections.abc import Iterator

from ampdoctor.model.plan import Plan
from ampdoctor.probe import internals
from ampdoctor.probe.adapters import attach_adapters
from ampdoctor.probe.endings import Endings
from ampdoctor.probe.failures import Failures
from ampdoctor.probe.journal import Journal
from ampdoctor.probe.loop.autocast import AutocastWatch
from ampdoctor.probe.loop.backward import BackwardWatch
from ampdoctor.probe.loop.forward import ForwardWatch
from ampdoctor.probe.loop.optimizers import OptimizerWatch
from ampdoctor.probe.loop.scaler import ScalerWatch
from ampdoctor.probe.loop.tally import Tally
from ampdoctor.probe.loop.weights import Weights
from ampdoctor.probe.models import Models
from ampdoctor.probe.ops.meanings import Meanings
from ampdoctor.probe.ops.ranges import Ranges
from ampdoctor.probe.ops.recorder import Recorder
from ampdoctor.probe.ops.table import OpTable
from ampdoctor.probe.patching import on_undo
from ampdoctor.probe.replay.replayer import Replayer


class Session:
    def __init__(self, plan: Plan, journal: Journal, endings: Endings) -> None:
        self.plan = plan
        self.journal = journal
        self.endings = endings
        self.training_began = False
        """Until then the script is loading, and ops are only followed for the origins of dtypes."""
        self.models = Models()
        self.ops = OpTable(self.models)
        self.ranges = Ranges()
        self.meanings = Meanings(journal, self.models)
        self.replay = Replayer(plan, journal, self.models)
        self.recorder = Recorder(self)
        self.failures = Failures(self)
        self.weights = Weights(self)
        self.tally = Tally(self)
        self.autocast = AutocastWatch(self)
        self.forward = ForwardWatch(self)
        self.backward = BackwardWatch(self)
        self.scaler = ScalerWatch(self)
        self.optimizers = OptimizerWatch(self)

    def attach(self) -> None:
        for watch in (self.autocast, self.forward, self.backward, self.scaler, self.optimizers):
            watch.attach()
        attach_adapters(self)
        self.endings.describe_op = self.failures.describe
        self.journal.before_stop.append(self._write_closing_facts)
        self.recorder.cover_this_thread()
        on_undo(self.recorder.leave_this_thread)
        on_undo(self.replay.end_pass)
        on_undo(self.weights.in_flight.take)
        forked = weakref.WeakMethod(self._forked)
        os.register_at_fork(after_in_child=lambda: (method := forked()) and method())

    def begin_training(self) -> None:
        if not self.training_began:
            self.training_began = True
            self.endings.describe_process()
        self.recorder.cover_this_thread()

    def write_facts(self) -> None:
        self.ranges.read()
        self.meanings.read_labels()
        self.backward.blame_unused_loss()
        self.optimizers.describe_all()
        self.weights.describe()
        if self.ops.rows:
            self.journal.write(self.ops.snapshot())

    @contextlib.contextmanager
    def shielded(self) -> Iterator[None]:
        """For the probe's own code. An error in it is our fault, and must never reach the script as its own."""
        try:
            with internals.unobserved():
                yield
        except Exception as error:
            self.journal.fault(error)

    @contextlib.contextmanager
    def noting_errors(self) -> Iterator[None]:
        """For a training call of the script's, whose error the script might catch."""
        try:
            yield
        except Exception as error:
            with self.shielded():
                self.endings.escaped(error)
            raise

    def _write_closing_facts(self) -> None:
        if self.training_began or self.journal.has_written:
            self.tally.report()
            self.endings.describe_process()
            # After an error inside a CUDA kernel, the device refuses every further call.
            with contextlib.suppress(*internals.DEVICE_ERRORS), internals.unobserved():
                self.write_facts()

    def _forked(self) -> None:
        """A DataLoader's worker inherits the probe, and must not report as if it were training."""
        self.journal.open = False
        self.recorder.leave_this_thread()
