"""Puts text that people typed into messages."""


def quoted(text: str, longest: int = 64) -> str:
    """Returns the text in quotes, as it was typed: `repr` would escape a backslash or a no-break space."""
    return f"'{text}'" if len(text) <= longest else f"'{text[:longest]}…'"
