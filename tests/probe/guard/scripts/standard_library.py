import atexit
import glob
import gzip
import importlib
import io
import logging.handlers
import mmap
import multiprocessing
import os
import pickle
import shelve
import shutil
import sqlite3
import tarfile
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def append(number):
    with open("log.txt", "a") as log:
        log.write(f"{number}\n")
    Path("workers", str(number)).mkdir(parents=True)


def main():
    atexit.register(lambda: print(Path("out/best.pt").write_text("at exit")))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append, range(8)))
    for offset, method in ((10, "fork"), (20, "spawn"), (30, "forkserver")):
        with multiprocessing.get_context(method).Pool(2) as pool:
            pool.map(append, range(offset, offset + 4))
            pool.map(os.rmdir, [f"workers/{offset}"])
    print(sorted(Path("log.txt").read_text().splitlines()), sorted(os.listdir("workers")))

    with tempfile.NamedTemporaryFile("w", dir="out", delete=False) as file:
        file.write("atomic")
    os.replace(file.name, "out/best.pt")
    with tempfile.NamedTemporaryFile(dir="out"), tempfile.TemporaryFile(dir="out"):
        print(len(os.listdir("out")))
    with tempfile.TemporaryDirectory() as folder:
        shutil.move("out/checkpoint-0", folder)
        print(Path(folder, "checkpoint-0/deep/weights.bin").read_text())
        shutil.copytree(folder, "out/back")
    shutil.copytree("out", Path.home() / "runs", dirs_exist_ok=True)
    os.link("notes.txt", "hard.txt")
    with open("hard.txt", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[:2] = b"NO"
    with io.FileIO("data/data.csv", "a") as file:
        file.write(b"3,4\n")
        print(file.name, isinstance(io.open(0, "rb", 0, closefd=False), io.FileIO))  # noqa: UP020, SIM115
    folder = os.open("out", os.O_RDONLY)
    os.close(os.open("made", os.O_CREAT | os.O_WRONLY, dir_fd=folder))
    os.rename("made", "moved", src_dir_fd=folder, dst_dir_fd=folder)
    os.fsync(folder)
    os.utime("out/model.safetensors", (10**9, 10**9))
    print(Path("notes.txt").read_text(), Path("../elsewhere/data.csv").read_text())
    print(os.path.getmtime("out/model.safetensors"))

    handler = logging.handlers.RotatingFileHandler("log.txt", maxBytes=20, backupCount=2)
    for number in range(5):
        handler.emit(logging.makeLogRecord({"msg": f"message {number}"}))
    for _ in range(2):
        with sqlite3.connect("runs.db") as database:
            database.execute("pragma journal_mode=wal")
            database.execute("create table if not exists runs (loss)")
            database.execute("insert into runs values (1)")
    print(sqlite3.connect("file:runs.db?mode=ro", uri=True).execute("select count(*) from runs").fetchall())
    with shelve.open("shelf") as shelf:
        shelf["key"] = 1
    with gzip.open("state.gz", "wb") as file:
        pickle.dump([open, os.stat], file)
    with tarfile.open(shutil.make_archive("archive", "gztar", "out")) as archive:
        print(sorted(archive.getnames()))
    with zipfile.ZipFile(shutil.make_archive("archive", "zip", "out")) as archive:
        archive.extractall("unpacked")

    Path("generated.py").write_text("VALUE = 7")
    print(importlib.import_module("generated").VALUE, importlib.import_module("sibling").VALUE)
    print(sorted(glob.glob("out/**", recursive=True)), sorted(map(str, Path.home().glob("runs/**/*.*"))))
    print(sorted((top, sorted(files)) for top, _, files in os.walk("unpacked")), Path("log.txt.1").read_text())


if __name__ == "__main__":
    main()
