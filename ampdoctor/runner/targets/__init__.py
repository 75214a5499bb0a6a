"""Reads the targets that are not scripts: recipes, with their data, and notebooks."""
