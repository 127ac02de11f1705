"""Turn texts into rows of token numbers, with the study's pinned tokenizer.

A row has `data.max_tokens` places, and `PADDING` fills those after its text. A text that is too
long keeps its beginning and its end, since a note's conclusion or a review's verdict comes last.
"""

import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from secure_fed.arrays import as_tensor
from secure_fed.data.encoder_files import pinned_file
from secure_fed.data.text_counts import TextCounts
from secure_fed.errors import InputError
from secure_fed.extras import require
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.encoders import TOKENIZER

if TYPE_CHECKING:
    from torch import Tensor

PADDING = -1

_LARGEST_TOKEN = 2**24  # float32 holds every smaller number exactly
_CHARACTERS_A_TOKEN = 32  # generous: the middle of a longer text is dropped before it is tokenised


class Tokeniser:
    """Tokenises as one study says. Each text's row depends on that text alone."""

    def __init__(self, data: Data) -> None:
        require("text", "Reading text")
        self._tokenizer = _parsed(pinned_file(data.encoder, TOKENIZER))
        self._prefix, (self._places,) = data.encoder.keys.prefix, data.input_shape

    def rows(self, texts: Sequence[str]) -> tuple["Tensor", TextCounts]:
        """Return the texts as int32 of (texts, `data.max_tokens`), and count the odd ones."""
        x, cut, failed = np.full((len(texts), self._places), PADDING, np.int32), 0, 0
        back = (self._places - 1) // 2
        for row, text in zip(x, texts, strict=True):
            whole = _tidy(text)
            kept = self._ends_of(whole)
            if (tokens := self._tokens_of(kept)) is None:
                failed += 1
                continue
            cut += len(tokens) > self._places or len(kept) < len(whole)
            if len(tokens) > self._places:
                tokens = tokens[: self._places - back] + tokens[-back:]
            row[: len(tokens)] = tokens
        return as_tensor(x), TextCounts(self._places, cut, failed=failed)

    def _tokens_of(self, text: str) -> list[int] | None:
        """Return a text's tokens, or None if the tokenizer fails on it.

        The study's author chooses the tokenizer. If it could stop a site, whether the site took
        part would tell that author whether some text holds a chosen word.
        """
        try:
            tokens = self._tokenizer.encode(f"{self._prefix}{text}".rstrip()).ids
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # a panic in the library is no `Exception`
            return None
        return [min(token, _LARGEST_TOKEN) for token in tokens]

    def _ends_of(self, text: str) -> str:
        each = _CHARACTERS_A_TOKEN * self._places
        return text if len(text) <= 2 * each + 1 else f"{text[:each]} {text[-each:]}"


def _tidy(text: str) -> str:
    """Return one spelling of a text, whichever system wrote its accents and its line ends."""
    valid = text.encode(errors="replace").decode()
    return " ".join(unicodedata.normalize("NFC", valid).split())


@lru_cache(maxsize=1)
def _parsed(content: bytes) -> Any:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_buffer(content)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(
            f"the encoder's {TOKENIZER} cannot be read ({error!s:.100}); write it with the "
            "tokenizer's save_pretrained"
        ) from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True  # a "[SEP]" that a user typed is only text
    return tokenizer
