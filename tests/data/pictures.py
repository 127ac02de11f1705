"""A picture that no turn or mirror leaves the same, and a way to read one file as a site would."""

import struct

import numpy as np

from secure_fed.data.image_folder import ImageFolder

_RANDOM = np.random.default_rng(0)
GREY, ALPHA = _RANDOM.integers(256, size=(2, 18, 34))
COLOUR = _RANDOM.integers(256, size=(18, 34, 3))


def shown(path, window=None):
    """The file in 8 bits, before it is resized, as (height, width, channels)."""
    folder = ImageFolder(path.parent, "train", labelled=False)
    row = folder.names.index(path.name)
    pixels = folder.pixels(row)
    with folder.blaming(row):
        return pixels.as_bytes(window).transpose(1, 2, 0).astype(int)


def assert_shows(path, expected, window=None, within=0):
    found, expected = shown(path, window), np.atleast_3d(expected)
    assert found.shape[:2] == expected.shape[:2]
    assert found.shape[2] >= expected.shape[2]
    assert np.abs(found - expected).max() <= within


def twelve_bit_jpeg():
    """An 8 by 8 picture in which every sample is 2048 (ITU T.81, annex B)."""

    def segment(marker, body):
        return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body

    one_code = b"\1" + bytes(16)  # of one bit, for the symbol 0
    return b"".join(
        [
            b"\xff\xd8",
            segment(0xDB, b"\0" + b"\1" * 64),
            segment(0xC1, struct.pack(">BHHB", 12, 8, 8, 1) + b"\1\x11\0"),
            segment(0xC4, b"\0" + one_code + b"\x10" + one_code),
            segment(0xDA, b"\1\1\0\0\x3f\0"),
            b"\x3f\xff\xd9",
        ]
    )
