"""Finds mixed-precision failures before a long fine-tune does."""

__version__ = "0.1.0"
