"""Code that is compiled for the GPU: `torch.compile` runs eagerly, and Triton and CUDA extensions cannot run."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import torch

from ampdoctor.probe.emulate.listener import Listener
from ampdoctor.probe.imports import when_imported
from ampdoctor.probe.patching import replace, wrap

Func = Callable[..., Any]

_COMPILE_FOR_THEMSELVES = ("bitsandbytes", "torch")


def install(listener: Listener) -> None:
    @wrap(torch, "compile")
    def _(compile: Func, model: Any = None, **options: Any) -> Any:
        caller = inspect.stack(0)[2].frame.f_globals.get("__name__", "")
        if not options.get("disable") and caller.partition(".")[0] not in _COMPILE_FOR_THEMSELVES:
            listener.changed("torch.compile ran eagerly")

        def eager(model: Any) -> Any:
            # A module keeps its wrapper, since scripts reach through `_orig_mod`.
            if not isinstance(model, torch.nn.Module) or options.get("disable"):
                return model
            compiled = compile(model, backend="eager")
            compiled.forward = model.__call__
            return compiled

        return eager if model is None else eager(model)

    @wrap(torch.nn.Module, "compile")
    def _(compile: Func, *args: object, **options: object) -> None:
        listener.changed("torch.compile ran eagerly")

    def refuse_extensions(cpp_extension: ModuleType) -> None:
        def build(load: Func, *args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(load).bind(*args, **kwargs).arguments
            sources = given.get("sources", [])
            files = [sources] if isinstance(sources, str) else sources
            if given.get("cuda_sources") or given.get("with_cuda") or any(str(file).endswith(".cu") for file in files):
                listener.cannot_run(f"the CUDA extension `{given['name']}` cannot be emulated")
            return load(*args, **kwargs)

        wrap(cpp_extension, "load")(build)
        wrap(cpp_extension, "load_inline")(build)

    def refuse_triton(runtime: ModuleType) -> None:
        def launch(kernel: Any, *args: object, **kwargs: object) -> NoReturn:
            while hasattr(kernel, "fn"):
                kernel = kernel.fn
            listener.cannot_run(f"the Triton kernel `{kernel.__name__}` cannot be emulated")

        for launcher in (runtime.JITFunction, runtime.Autotuner):
            replace(launcher, "run", launch)

    when_imported("torch.utils.cpp_extension", refuse_extensions)
    when_imported("triton.runtime", refuse_triton)
