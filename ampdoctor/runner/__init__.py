"""Starts the script under the probe, enforces limits and folds its events into a Trace."""
