"""Native readers and writers that need more than one argument translated."""

import os
import re
from types import ModuleType
from typing import Any

from ampdoctor.probe.guard import backstop, changes, store, view
from ampdoctor.probe.guard.hooks import Function, around
from ampdoctor.probe.guard.native import is_too_large_to_copy
from ampdoctor.probe.imports import when_imported


def install() -> None:
    when_imported("sentencepiece", _follow_sentencepiece_training)
    when_imported("numpy", _map_large_files_privately)
    when_imported("torch.utils.cpp_extension", _follow_extension_builds)
    when_imported("huggingface_hub.file_download", _follow_xet)


def _map_large_files_privately(numpy: ModuleType) -> None:
    @around(numpy.memmap, "__new__")
    def _(
        new: Function, cls: type, /, filename: Any, dtype: Any = "uint8", mode: str = "r+", *args: Any, **kwargs: Any
    ) -> Any:
        if (
            mode == "r+"
            and isinstance(filename, str | os.PathLike)
            and is_too_large_to_copy(view.locate(os.fspath(filename)))
        ):
            mode = "c"
        return new(cls, filename, dtype, mode, *args, **kwargs)


def _follow_sentencepiece_training(module: ModuleType) -> None:
    """Its options come as keywords or as one command line."""
    translators: dict[str, Function] = {"input": view.readable, "model_prefix": changes.writable}

    def translated(option: str, value: Any) -> str:
        paths = value if isinstance(value, list) else str(value).split(",")
        return ",".join(translators[option](os.fspath(path)) for path in paths)

    @around(module.SentencePieceTrainer, "Train", "train")
    def _(train: Function, /, arg: Any = None, **kwargs: Any) -> Any:
        if isinstance(arg, str):
            arg = re.sub(r"--(input|model_prefix)=(\S+)", lambda m: f"--{m[1]}={translated(m[1], m[2])}", arg)
        kwargs.update({option: translated(option, kwargs[option]) for option in translators if option in kwargs})
        return train(arg, **kwargs)


def _follow_extension_builds(module: ModuleType) -> None:
    @around(module, "_get_build_directory")
    def _(find: Function, /, *args: Any, **kwargs: Any) -> str:
        folder = find(*args, **kwargs)
        if backstop.allows(view.locate(folder).virtual) and view.readable(folder) == folder:
            return str(folder)
        # The compiler cannot write to a cache that did not exist when the run began.
        return store.folder(f"build-{store.digest(folder)}")


def _follow_xet(module: ModuleType) -> None:
    @around(module, "xet_get")
    def _(download: Function, /, *, incomplete_path: Any, **kwargs: Any) -> None:
        import shutil

        place = view.locate(os.fspath(incomplete_path))
        if backstop.allows(place.content):
            download(incomplete_path=type(incomplete_path)(changes.writable(place.virtual)), **kwargs)
            return
        staged = type(incomplete_path)(store.folder("tmp"), store.digest(place.virtual))
        download(incomplete_path=staged, **kwargs)
        shutil.move(staged, incomplete_path)
