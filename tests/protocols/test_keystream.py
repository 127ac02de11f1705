import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from secure_fed.protocols.fixed_point import BLOCK
from secure_fed.protocols.masked.keystream import Mask, apply_masks


@pytest.mark.parametrize("cores", [1, 2, 3, 64])
@pytest.mark.parametrize("narrow", [0, 20 * BLOCK + 4])
def test_a_mask_is_one_unbroken_keystream_on_any_number_of_cores(monkeypatch, cores, narrow):
    monkeypatch.setattr("os.cpu_count", lambda: cores)
    words, key = np.zeros(70 * BLOCK + 3, np.uint32), bytes(range(32))
    apply_masks(words, [Mask(key)], narrow=narrow)
    stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
    assert words.tobytes() == stream.update(bytes(words.nbytes))
