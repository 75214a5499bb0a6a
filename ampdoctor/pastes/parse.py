"""Text to Failure."""

from ampdoctor.model.failure import Failure
from ampdoctor.pastes.cleaning import clean
from ampdoctor.pastes.crashes import sort_errors
from ampdoctor.pastes.layout import restore
from ampdoctor.pastes.logs import read_log
from ampdoctor.pastes.prefixes import strip_prefixes
from ampdoctor.pastes.records import unpack
from ampdoctor.pastes.setups import read_setup
from ampdoctor.pastes.tracebacks import find_tracebacks


def parse(paste: str) -> Failure:
    lines = restore(strip_prefixes(clean(unpack(paste))))
    found = find_tracebacks(lines)
    # A library's source holds settings and error messages that say nothing about this run.
    text = "\n".join(line.text for index, line in enumerate(lines) if index not in found.library_source)
    errors, launcher_error = sort_errors(found, text)
    frames = [*found.loose_frames, *(frame for error in errors for frame in error.frames)]
    return Failure(
        errors=errors,
        launcher_error=launcher_error,
        loose_frames=tuple(found.loose_frames),
        log=read_log(text),
        setup=read_setup(text, frames),
        text=text,
    )
