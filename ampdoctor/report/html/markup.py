"""Builds HTML and SVG. A plain string is always escaped, so a user's text cannot become markup."""

import html
from collections.abc import Iterable
from typing import Union

from ampdoctor.report.outline import inert_lines


class Markup(str):
    """Text that is already HTML."""


Content = Union[str, None, Iterable["Content"]]  # noqa: UP007
_VOID = ("input", "meta")


def tag(element: str, /, *content: Content, **attributes: str | float | None) -> Markup:
    """`class_` and `stroke_width` stand for `class` and `stroke-width`."""
    listed = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{_escaped(value if isinstance(value, str) else f"{value:.5g}")}"'
        for name, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{element}{listed}>" + ("" if element in _VOID else f"{_joined(content)}</{element}>"))


def prose(text: str) -> list[str]:
    """Sets what stands between backticks as code."""
    parts = text.split("`")
    if len(parts) % 2 == 0:
        return [text]
    return [tag("code", part) if position % 2 else part for position, part in enumerate(parts)]


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else _escaped(content)
    return "".join(map(_joined, content or ()))


def _escaped(text: str) -> str:
    return html.escape(inert_lines(text))
