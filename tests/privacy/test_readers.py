"""Under DP, one more row in a file changes no other row that a site reads."""

from collections import Counter

import numpy as np
import pytest
from scipy.io import savemat

from secure_fed.clients.dataset import load_site_data
from secure_fed.data import digit_five
from tests.privacy.sites import model_settings


def save_mat(folder, x, y):
    savemat(folder / "a.mat", {"train_data": x, "train_label": y[:, None]})
    return folder / "a.mat"


def save_npz(folder, x, y):
    np.savez(folder / "a.npz", x=x, y=y)
    return folder / "a.npz"


def moved(folder, save, keys):
    """How many rows enter or leave a part of the site's data when one is put in front."""
    rng = np.random.default_rng(0)
    x, y = rng.integers(256, size=(41, 19, 21, 3), dtype=np.uint8), rng.integers(2, size=41)
    settings = model_settings({"name": "cnn"}, {"data.classes": ["0", "1"]} | keys)
    found = Counter()
    for first, sign in ((0, 1), (1, -1)):
        data = load_site_data(settings, "a", save(folder, x[first:], y[first:]))
        for part, rows in data._asdict().items():
            for image in rows.x:
                found[part, image.tobytes()] += sign
    return sum(map(abs, found.values()))


def test_digit_five_takes_its_subset_only_without_dp(tmp_path, monkeypatch):
    monkeypatch.setitem(digit_five._MOST, "train", 20)
    keys = {"data.reader": "digit-five"}
    assert moved(tmp_path, save_mat, keys) == 1
    assert moved(tmp_path, save_mat, keys | {"privacy.epsilon": float("inf")}) > 2


@pytest.mark.parametrize("channels", [1, 3])
def test_an_archives_images_are_resized_and_held_out_each_by_itself(tmp_path, channels):
    assert moved(tmp_path, save_npz, {"data.channels": channels}) == 1
