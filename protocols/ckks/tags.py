"""The tags by which an opener knows that it has decrypted the survivors' sum, and nothing else.

A site's tag j is ⟨k_j, x⟩ + pad_j(site) mod 2⁶⁴, with x sign-extended. An error in a total is
below 2³² in each place, so it changes ⟨k_j, ·⟩ by one of at least 2³³ equally likely values:
a forgery passes both tags with probability 2⁻⁶⁶. Mod 2³², an error of 2³¹ would pass 1 in 4.
"""

from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from secure_fed.protocols.derive import derive_key
from secure_fed.protocols.fixed_point import BLOCK

TAG = np.dtype("<u8")
TAG_BYTES = 16

Tags = NDArray[np.uint64]


def tags_of(secret: bytes, integers: NDArray[np.int32], sites: Iterable[str]) -> Tags:
    """Compute what the tags of `sites` add up to, if their vectors add up to `integers`.

    `secret` must be particular to one sum and one broadcast.
    """
    stream = Cipher(algorithms.AES(derive_key(secret, "tag key")), modes.CTR(bytes(16))).encryptor()
    tags, zeros = np.zeros(2, TAG), memoryview(bytes(TAG_BYTES * BLOCK))
    scratch = bytearray(len(zeros) + 16)
    for start in range(0, len(integers), BLOCK):
        x = integers[start : start + BLOCK].astype(np.int64).view(np.uint64)
        stream.update_into(zeros[: TAG_BYTES * len(x)], scratch)
        tags += np.frombuffer(scratch, TAG, 2 * len(x)).reshape(2, -1) @ x
    for site in sites:
        tags += np.frombuffer(derive_key(secret, "tag pad", site), TAG, 2)
    return tags
