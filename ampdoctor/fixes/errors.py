"""Why a fix could not be made, or not be written."""

from ampdoctor.model.errors import InputError


class NoSafeEdit(Exception):
    """No edit is sure to do what the fix asks. The message is the reason, for the user."""


class WriteError(InputError):
    """The edits were not written. The message says why, and what state the files are in."""
