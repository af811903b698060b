"""Makes a stranger's text safe to show."""

import unicodedata


def printable(text: str, *, keep: str = "", replacement: str = "") -> str:
    """Control and direction characters could drive a terminal or reorder a page.

    Each one that is not in `keep` becomes `replacement`, or by default its escape sequence.
    """
    if text.isprintable():
        return text
    return "".join(
        char
        if char in keep or char.isprintable() or unicodedata.category(char) == "Zs"
        else replacement or char.encode("unicode_escape").decode()
        for char in text
    )
