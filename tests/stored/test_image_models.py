"""A stored image model reads each scale as the release that trained it did.

Beside each model are the logits that its own release gave for the inputs that it could read.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import secure_fed
from tests.stored.scans import write_scans


@pytest.mark.parametrize(
    "name", ["5b35fa4/images/no-window", "07914b3/images/no-window", "07914b3/images/window"]
)
def test_an_image_model_gives_the_same_predictions_on_every_scale(tmp_path, name):
    stored = Path(__file__).parent / name
    model = secure_fed.load_model(stored.with_suffix(".safetensors"))
    expected = json.loads(stored.with_suffix(".json").read_text())
    write_scans(tmp_path)
    assert len(expected) >= 13
    for scan, logits in expected.items():
        found = model(model.read(tmp_path / scan)).detach()
        np.testing.assert_allclose(found, logits, atol=1e-5, err_msg=scan)
