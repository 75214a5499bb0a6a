"""Edits of Python code. libcst finds the places; the text is spliced, so that all else stays as it was."""
