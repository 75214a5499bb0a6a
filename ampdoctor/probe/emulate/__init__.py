"""The emulated GPU. Importing this package does not import torch."""

import os
from types import ModuleType

from ampdoctor.model.gpus import Gpu
from ampdoctor.probe.emulate import shrinking
from ampdoctor.probe.emulate.listener import Listener
from ampdoctor.probe.imports import when_imported

__all__ = ["Listener", "install", "install_downsizing"]

_emulating = False


def install(gpu: Gpu, *, listener: Listener, count: int = 1) -> None:
    """Make this process see at least `count` of `gpu`, from the moment that it imports torch."""
    global _emulating
    _emulating = True
    # Huge pages for large tensors. Without them, faulting in each fp32 copy of a weight costs more than using it.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

    def emulate(torch: object) -> None:
        from ampdoctor.probe.emulate import (
            attention,
            autocast,
            compilers,
            cuda_api,
            deepspeed,
            flash_attention,
            kernels,
            libraries,
            mode,
            parallel,
        )

        autocast.install()
        kernels.install()
        attention.install(gpu)
        cuda_api.install(gpu, count, listener)
        parallel.install(listener)
        compilers.install(listener)
        libraries.install(gpu, listener)
        deepspeed.install(listener)
        flash_attention.install(gpu, listener)
        mode.install(listener)

    when_imported("torch", emulate)


def install_downsizing(*, shrink: bool, random_weights: bool, listener: Listener) -> None:
    """Cut the job down as asked, and refuse a model that this machine's memory cannot hold."""

    def downsize_models(modeling: ModuleType) -> None:
        from ampdoctor.probe.emulate import memory_limit, weights

        # Each wraps the one before, so a model is cut down, then measured, then built.
        if random_weights:
            weights.install(modeling, listener)
        memory_limit.install(modeling, listener, shrunk=shrink, emulating=lambda: _emulating)
        if shrink:
            shrinking.cut_layers(modeling, listener)

    when_imported("transformers.modeling_utils", downsize_models)
    if shrink:
        shrinking.cut_batches(listener)
