"""Applies seeded random file operations, and prints each result and what the tree then holds."""

import errno
import os
import random
import shutil
import sys
import zlib
from pathlib import Path

pick = random.Random(int(sys.argv[1])).choice
TOP = os.path.dirname(os.getcwd())
NAMES = ["out", "new", "log.txt", "best.pt", "checkpoint-0", "deep", "latest"]


def tree(folder):
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_symlink():
            yield entry.path, os.readlink(entry), os.path.isdir(entry)
        elif entry.is_dir():
            yield entry.path, sorted(os.listdir(entry))
            yield from tree(entry.path)
        else:
            yield entry.path, entry.stat().st_mode, entry.stat().st_size, zlib.crc32(Path(entry).read_bytes())


def some_path():
    known = [entry[0] for entry in tree(TOP) if not entry[0].endswith((".py", "project", "home"))]
    folders = [f"{TOP}/project", f"{TOP}/home", *filter(os.path.isdir, known)]
    path = pick([pick(known or folders[:1]) if known else f"{TOP}/new", f"{pick(folders)}/{pick(NAMES)}"])
    return pick([path, path, os.path.relpath(path), Path(path), os.fsencode(path), f"{path}/{pick(NAMES)}"])


def write(path, mode):
    with open(path, mode) as file:
        file.write("text")
        return file.name


def visit(path):
    os.chdir(path)
    try:
        return os.getcwd(), write("log.txt", "a"), sorted(os.listdir(".."))
    finally:
        os.chdir(f"{TOP}/project")


OPERATIONS = {
    "write": lambda a, b: write(a, pick(["w", "a", "x", "r+"])),
    "read": lambda a, b: Path(os.fsdecode(a)).read_text(),
    "touch": lambda a, b: Path(os.fsdecode(a)).touch(),
    "truncate": lambda a, b: os.truncate(a, 2),
    "chmod": lambda a, b: os.path.isfile(a) and os.chmod(a, 0o600),
    "mkdir": lambda a, b: os.mkdir(a),
    "makedirs": lambda a, b: os.makedirs(a, exist_ok=True),
    "remove": lambda a, b: os.remove(a),
    "rmdir": lambda a, b: os.rmdir(a),
    "rmtree": lambda a, b: shutil.rmtree(a, ignore_errors=True),
    "rename": os.rename,
    "replace": os.replace,
    "copy": lambda a, b: shutil.copy2(os.fsdecode(a), os.fsdecode(b)),
    "symlink": lambda a, b: os.symlink(pick([os.path.abspath(a), pick(NAMES)]), b),
    "realpath": lambda a, b: (os.path.realpath(a), os.path.exists(a), os.access(a, os.R_OK)),
    "visit": lambda a, b: visit(a),
}

for _ in range(int(sys.argv[2])):
    name, first, second = pick(list(OPERATIONS)), some_path(), some_path()
    try:
        result = OPERATIONS[name](first, second)
    except OSError as error:
        # With two faults in one call, systems differ in which they name.
        result = "refused" if name in ("rename", "replace") else (errno.errorcode.get(error.errno), error.filename)
    print(name, first, second, result, zlib.crc32(repr(list(tree(TOP))).encode()))
