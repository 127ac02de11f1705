"""Read users' TOML, with limits on size and depth that the parser lacks, in one Unicode form."""

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from secure_fed.errors import InputError
from secure_fed.study.keys.draft import Document

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 32

# The parser's time and memory grow with the square of a dotted key's parts.
_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_KEY = re.compile(rf"(?:\.[ \t]*+{_PART}[ \t]*+){{{MAX_DEPTH}}}")
_TOO_DEEP = f"it nests over {MAX_DEPTH} deep"


def read_toml(path: Path, what: str) -> Document:
    """Read a TOML file, or raise `InputError`. `what` names the kind of file in messages."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over 16 MiB, too large for a {what}; check the path")
        return parse_toml(path.read_text(encoding="utf-8-sig"))
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give the path of a {what} file") from None
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8 ({error!s:.200}); fix it there") from None


def parse_toml(text: str) -> Document:
    """Parse TOML, or raise `ValueError`. All text but file names is normalised to NFC."""
    if _DEEP_KEY.search(text):
        raise ValueError(_TOO_DEEP)
    try:
        document: Document = _composed(tomllib.loads(text), 0)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    return document


def _composed(value: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, list):
        return [_composed(each, depth + 1) for each in value]
    if not isinstance(value, dict):
        return unicodedata.normalize("NFC", value) if isinstance(value, str) else value
    table = {}
    for key, each in value.items():
        if (name := _composed(key, depth)) in table:
            raise ValueError(f"the key {name!r} is there twice, in two Unicode forms")
        is_file = key in ("path", "weights", "start_from") and isinstance(each, str)
        table[name] = each if is_file else _composed(each, depth + 1)
    return table
