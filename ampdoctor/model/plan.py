"""What the runner tells the probe."""

from dataclasses import dataclass, field
from typing import Literal

PLAN_VARIABLE = "AMPDOCTOR_PLAN"
"""The environment variable that holds the plan, as JSON."""

Device = Literal["auto", "cuda", "cpu"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    scratch: str = ""
    """A folder of the run's own. Events go in its `events` folder."""
    script: str = ""
    """The user's file, which counts as theirs wherever it lies."""
    steps: int = 2
    device: Device = "auto"
    emulate: str | None = None
    gpu_count: int = 1
    """How many GPUs to emulate at least."""
    shrink: bool = False
    random_weights: bool = False
    record_ops: bool = True
    reference: bool = True
    hurry_scaler: bool = True
    """After an overflow, lower the loss scale in a few large steps."""
    overlays: dict[str, str] = field(default_factory=dict)
    """Paths at which the script sees the content of another file."""
