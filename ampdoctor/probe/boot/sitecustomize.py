"""Starts the probe in each Python process of a run, which finds this folder on PYTHONPATH.

The script is then started by Python itself, so `__main__`, `sys.argv` and `sys.path` are as they always are.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _load(name: str, search_path: list[str]) -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, search_path)
    if spec is not None and spec.loader is not None:
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _boot() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    _load("sitecustomize", sys.path)
    # A helper process may be an older Python than the script's.
    if "AMPDOCTOR_PLAN" not in os.environ or sys.version_info[:2] < (3, 10):
        return
    # Loaded by its path, so that none of the packages next to it shadow the script's own.
    _load("ampdoctor", [os.path.normpath(os.path.join(here, "..", "..", ".."))])
    importlib.import_module("ampdoctor.probe.start").start()


_boot()
