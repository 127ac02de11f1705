"""Format words, counts and untrusted text for a terminal or a page."""


def printable(text: str) -> str:
    """Replace line breaks and control characters, on which a terminal would act, with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def sentence(words: str) -> str:
    """Capitalise the first letter. Unlike `str.capitalize`, this leaves the others alone."""
    return words[:1].upper() + words[1:]


def counted(number: int, thing: str) -> str:
    """Return a count with its noun, such as `1 round` or `1,200 rows`."""
    return f"{number:,} {thing}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    """Return a length of time in words, such as `3 min 20 s`."""
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
