"""Ends every process of a run and removes its scratch folder.

It runs as a process of its own, and acts when its standard input closes. So it cleans up even if ampdoctor is killed.
"""

import contextlib
import os
import shutil
import signal
import stat
import sys
import time


def end_processes(group: int, scratch: str) -> None:
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGKILL)
    for _ in range(200):
        strays = _processes_of(scratch)
        if not strays:
            return
        for process in strays:
            with contextlib.suppress(OSError):
                os.kill(process, signal.SIGKILL)
        time.sleep(0.01)


def _processes_of(scratch: str) -> list[int]:
    """A process can leave the group, but it still has the run's folder in its environment."""
    mark = os.fsencode(os.path.basename(scratch))
    found = []
    for entry in os.listdir("/proc") if os.path.isdir("/proc") else ():
        if entry.isdigit() and int(entry) != os.getpid():
            with contextlib.suppress(OSError), open(f"/proc/{entry}/environ", "rb") as file:
                if mark in file.read():
                    found.append(int(entry))
    return found


def _remove(scratch: str) -> None:
    for folder, inner, _ in os.walk(scratch):
        for path in (os.path.join(folder, name) for name in inner):
            if not os.path.islink(path):
                with contextlib.suppress(OSError):
                    os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    for group in sys.stdin.read().split():
        end_processes(int(group), sys.argv[1])
    _remove(sys.argv[1])
