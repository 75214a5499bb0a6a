import json
import os
import shutil
import subprocess
import sys
import textwrap

import pytest

# Tests run side by side, one to a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty working folder, and a function that writes a file in it."""
    monkeypatch.chdir(tmp_path)

    def write(text, name="train.py"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
        return name

    return write


@pytest.fixture
def run_cli():
    def run(*arguments, **options):
        command = [sys.executable, "-m", "ampdoctor", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)

    return run


@pytest.fixture
def check_json(run_cli):
    """Runs `ampdoctor check`, and gives its exit code and its report."""

    def run(*arguments):
        done = run_cli("check", "--format", "json", *arguments)
        assert "Traceback" not in done.stderr, done.stderr
        return done.returncode, json.loads(done.stdout)

    return run


@pytest.fixture(scope="session")
def program():
    """Finds a program on PATH. Without it a test is skipped, except in CI."""

    def find(name):
        if found := shutil.which(name):
            return found
        return (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{name} is not on PATH")

    return find
