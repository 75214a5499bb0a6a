"""Decides which paths are written for real: devices, and download and build caches."""

import contextlib
import contextvars
import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ampdoctor.probe.guard import store, view
from ampdoctor.probe.guard.hooks import argument, around
from ampdoctor.probe.imports import when_imported

# A home such as HF_HOME=/workspace may hold the user's own files as well, so only these parts of it count.
_WHOLE = ("",)
_HF_PARTS = ("hub", "datasets", "xet", "assets", "modules")
_XDG_PARTS = (*(f"huggingface/{part}" for part in _HF_PARTS), "torch", "torch_extensions", "pip", "uv", "ampdoctor")
_VARIABLES = {
    "XDG_CACHE_HOME": _XDG_PARTS,
    "HF_HOME": _HF_PARTS,
    "TORCH_HOME": ("hub",),
    "TRITON_HOME": (".triton",),
    "HF_HUB_CACHE": _WHOLE,
    "HF_XET_CACHE": _WHOLE,
    "HF_DATASETS_CACHE": _WHOLE,
    "HF_MODULES_CACHE": _WHOLE,
    "TORCH_EXTENSIONS_DIR": _WHOLE,
    "TORCHINDUCTOR_CACHE_DIR": _WHOLE,
    "TRITON_CACHE_DIR": _WHOLE,
    "CUDA_CACHE_PATH": _WHOLE,
    "PIP_CACHE_DIR": _WHOLE,
    "UV_CACHE_DIR": _WHOLE,
}
_IN_HOME = (".cache", ".triton", ".nv", "Library/Caches")
_LOGIN_FILES = ("/huggingface/token", "/huggingface/stored_tokens")

_project: list[str] = []
_being_filled: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("being_filled", default=())


def remember_project() -> None:
    """Note the folders that stay guarded even if they lie in a cache or in shared memory."""
    script = sys.argv[0] if getattr(sys, "argv", None) and sys.argv[0].endswith(".py") else "."
    _project[:] = [view.cwd(), view.locate(os.path.dirname(script) or ".").virtual]


def folders() -> tuple[str, ...]:
    """The caches that the environment names at this moment; the script may set these variables itself."""
    return _folders(os.path.expanduser("~"), *map(os.environ.get, _VARIABLES))


@functools.cache
def _folders(home: str, *values: str | None) -> tuple[str, ...]:
    named = [os.path.join(home, name) for name in _IN_HOME]
    for (variable, parts), value in zip(_VARIABLES.items(), values, strict=True):
        if value:
            is_dedicated = variable == "XDG_CACHE_HOME" and "cache" in os.path.basename(value.rstrip("/")).lower()
            named += [os.path.join(os.path.expanduser(value), part) for part in (_WHOLE if is_dedicated else parts)]
    named += [os.path.join(home, ".cache", part) for part in _XDG_PARTS]
    resolved = dict.fromkeys(view.locate(path).virtual for path in named)
    return tuple(path for path in resolved if not any(is_within(own, path) for own in (home, *_project)))


def is_within(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder.rstrip("/") + "/")


def covers(path: str) -> bool:
    if store.holds(path) or path.endswith(_LOGIN_FILES):
        return False
    if view.is_kernel_path(path):
        return not any(own.startswith("/dev/shm/") and is_within(path, own) for own in _project)
    return any(is_within(path, folder) for folder in (*_being_filled.get(), *folders()))


@contextlib.contextmanager
def _filling(folder: Any) -> Iterator[None]:
    """Let one library call write to its cache. The script's own writes to the same folder stay in the view."""
    added = (view.locate(os.path.expanduser(folder)).virtual,) if folder else ()
    token = _being_filled.set(_being_filled.get() + added)
    try:
        yield
    finally:
        _being_filled.reset(token)


def install() -> None:
    when_imported("huggingface_hub.file_download", _follow_hub)
    when_imported("datasets.builder", _follow_datasets)
    when_imported("torch.hub", _follow_torch_hub)


def _follow_hub(module: ModuleType) -> None:
    @around(module, "_hf_hub_download_to_cache_dir")
    def _(download: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with _filling(kwargs.get("cache_dir")):
            return download(*args, **kwargs)


def _follow_datasets(module: ModuleType) -> None:
    @around(module.DatasetBuilder, "download_and_prepare")
    def _(prepare: Callable[..., Any], builder: Any, /, *args: Any, **kwargs: Any) -> Any:
        to_cache = argument(args, kwargs, 0, "output_dir") is None
        with _filling(getattr(builder, "_cache_dir_root", None) if to_cache else None):
            return prepare(builder, *args, **kwargs)


def _follow_torch_hub(module: ModuleType) -> None:
    @around(module, "load_state_dict_from_url", "_get_cache_or_reload")
    def _(load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with _filling(kwargs.get("model_dir") or module.get_dir()):
            return load(*args, **kwargs)
