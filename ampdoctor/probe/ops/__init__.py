"""Sees every op: its dtypes, its place, where its dtypes came from, and the range of its values."""
