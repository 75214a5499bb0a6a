"""Bytes to text: encodings, binary input and the size limit."""

import codecs
import os
import re
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

from ampdoctor.model.byte_order_marks import wide_encoding
from ampdoctor.model.errors import InputError
from ampdoctor.pastes.condensing import condense
from ampdoctor.pastes.records import notebook_text

MAX_BYTES = 2**31
# A notebook must be parsed whole. A larger one is read as a log.
_MAX_NOTEBOOK_CHARACTERS = 2**25
_CHUNK_BYTES = 2**20
_SAMPLE = 4096


def read_file(path: str) -> str:
    try:
        with open(path, "rb") as file:
            _check_size(os.fstat(file.fileno()).st_size, path)
            return read_stream(file, path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_stream(stream: BinaryIO, name: str) -> str:
    """The text, or the parts of it that matter if it is long. Memory does not grow with its size."""
    chunks = _decoded(stream, name)
    held = [next(chunks, "")]
    if held[0].lstrip().startswith("{") and '"cell_type"' in held[0]:
        size = len(held[0])
        while size < _MAX_NOTEBOOK_CHARACTERS and (chunk := next(chunks, None)) is not None:
            held.append(chunk)
            size += len(chunk)
        if size < _MAX_NOTEBOOK_CHARACTERS and (cells := notebook_text("".join(held))):
            held = [cells]
    text = condense(chain(held, chunks))
    if not text.strip():
        raise InputError(f"{name} is empty: give a traceback or a training log")
    return text


def _decoded(stream: BinaryIO, name: str) -> Iterator[str]:
    chunk = stream.read(_CHUNK_BYTES)
    decoder = codecs.getincrementaldecoder(_encoding(chunk[:_SAMPLE]))(errors="replace")
    size = 0
    while chunk:
        text = decoder.decode(chunk)
        if not size and _is_binary(text.strip("\0")[:_SAMPLE]):
            raise InputError(f"{name} is binary, not a traceback or a log; if it is compressed, unpack it first")
        size += len(chunk)
        _check_size(size, name)
        # Shared file systems leave runs of NUL in logs, and so does appending UTF-16 to a UTF-8 file.
        yield text.replace("\0", "")
        chunk = stream.read(_CHUNK_BYTES)


def _encoding(sample: bytes) -> str:
    if marked := wide_encoding(sample):
        return marked
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) > max(len(sample) // 8, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    # Error messages are ASCII, so a legacy code page loses only prose.
    return "utf-8-sig"


def _is_binary(sample: str) -> bool:
    controls = re.findall(r"\0+|[\x01-\x06\x0e-\x1a\x1c-\x1f]", sample)
    return len(controls) > 0.02 * len(sample.replace("\0", ""))


def _check_size(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{name} is over {MAX_BYTES // 2**30} GiB: pass its end, with `tail -c 100M`")
