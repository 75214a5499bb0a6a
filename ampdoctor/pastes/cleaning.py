"""Removes what terminals, browsers, editors and mail add to text."""

import re

_ANSI = r"(?:\x1b|␛|\^\[|#033|\\033|\\x1b|\ufffd|←)\[[0-?]{0,40}[@-~]|\x1b\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)"
# A colour code whose escape character was lost in copying.
_BARE_COLOUR = r"\[\d{1,3}(?:;\d{1,3}){0,8}m(?![a-z]{0,2}\])"
_PLAIN_CHARACTERS = str.maketrans(
    {
        **dict.fromkeys("\u201c\u201d\u201e\u00ab\u00bb", '"'),
        **dict.fromkeys("\u2018\u2019", "'"),
        **dict.fromkeys("\u00a0\u2007\u202f\u3000", " "),
        **dict.fromkeys("\r\x0b\x0c\x85\u2028\u2029", "\n"),
        **dict.fromkeys("\ufeff\u200b\u200c\u200d\u200e\u200f\u00ad\x00\x07\x08\x1b"),
        **dict.fromkeys("\u2013\u2014", "--"),
        "\u2212": "-",
        "\uff1a": ": ",
    }
)


def clean(text: str) -> str:
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n")
    if "</" in text or "<br" in text:
        text = _without_tags(text)
    if "&" in text and re.search(r"&(?:[a-z]{2,6}|#\d{2,5}|#x[0-9a-fA-F]{2,4});", text):
        import html  # Its table of entities is slow to load.

        # Twice, since a page that quotes a page escapes the ampersands again.
        for _ in range(2):
            text = re.sub(r"&#?\w{2,8};", lambda entity: html.unescape(entity[0]), text)
    if "[" in text:
        text = re.sub(_ANSI, "", text)
        if "[0m" in text or "[39m" in text:
            text = re.sub(_BARE_COLOUR, "", text)
    text = text.translate(_PLAIN_CHARACTERS)
    if "**" in text:
        text = re.sub(r"\*\*([\w.]{1,80}(?:Error|Exception):?)\*\*", r"\1", text)
    if "\\_" in text and ":\\" not in text:
        text = re.sub(r"\\([_*\[\]<>`])", r"\1", text)
    return text


def _without_tags(text: str) -> str:
    """Only known tags go, since a traceback has angle brackets of its own."""
    text = re.sub(r"</t[dh]>\s{0,80}", "\t", text)
    text = re.sub(r"<br ?/?>\n?|</(?:tr|p|div|li|summary)>\n?", "\n", text)
    tags = "pre|code|span|div|p|b|i|a|em|strong|font|details|summary|blockquote|table|thead|tbody|tr|td|th|ul|li"
    return re.sub(rf"</?(?:{tags})(?: [^<>\n]{{0,300}})?>", "", text)
