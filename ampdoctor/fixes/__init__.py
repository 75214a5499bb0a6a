"""Turns a fix's intents into edits of the user's files."""
