"""What the command line adds to a recipe."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class RecipeOptions:
    overrides: tuple[str, ...] = ()
    """Each is `key=value`."""
