"""The emulated GPU. Importing this package does not import torch."""

from ampdoctor.model.gpus import Gpu
from ampdoctor.probe.emulate.listener import Listener

__all__ = ["Listener", "install", "install_downsizing"]


def install(gpu: Gpu, *, listener: Listener) -> None:
    """Make this process see `gpu`, from the moment that it imports torch."""


def install_downsizing(*, shrink: bool, random_weights: bool, listener: Listener) -> None:
    """Cut the job down as asked, and refuse a model that this machine's memory cannot hold."""
