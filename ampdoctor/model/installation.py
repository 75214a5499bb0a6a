"""What an interpreter and its machine have for training."""

from dataclasses import dataclass, field

_LEAST_CAPABILITY = {
    "fp16 tensor cores": (7, 0),
    "bf16": (8, 0),
    "tf32": (8, 0),
    "FlashAttention 2": (8, 0),
    "fp8": (8, 9),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class InstalledGpu:
    name: str
    memory: int | None = None
    capability: tuple[int, int] | None = None
    """None for a GPU that is not NVIDIA's."""

    @property
    def supports(self) -> dict[str, bool]:
        """What the hardware has. Empty where that is not known."""
        capability = self.capability
        return {feature: capability >= least for feature, least in _LEAST_CAPABILITY.items()} if capability else {}


@dataclass(frozen=True, slots=True, kw_only=True)
class Installation:
    python: str = ""
    system: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    build: str = ""
    """What torch was built for."""
    driver: str = ""
    gpus: tuple[InstalledGpu, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)
    """Those in the environment that bear on precision or on the choice of GPU."""
    plug_ins: tuple[str, ...] = ()
    problem: str = ""
    """Why torch could not be asked."""
