"""Text for terminals."""

import unicodedata


def printable(text: str, *, keep: str = "") -> str:
    """Spells out control and direction characters, so that a stranger's text cannot drive the terminal."""
    return "".join(
        char
        if char in keep or char.isprintable() or unicodedata.category(char) == "Zs"
        else char.encode("unicode_escape").decode()
        for char in text
    )


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
