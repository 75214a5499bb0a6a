"""Turns pasted text into a Failure."""
