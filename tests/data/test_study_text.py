"""A study file in either Unicode form, and small ones that would swamp the parser."""

from unicodedata import normalize

import pytest

from secure_fed import InputError, Study
from secure_fed.study.study import parse_overrides

STUDY = """
[data]
kind = "table"
label = "décès"
classes = ["né", "mort"]
columns."âge" = { categories = ["é", "è"] }
[sites]
"Zürich" = { rows = 40, path = "ü.csv" }
b.rows = 40
c.rows = 40
"""


def load(tmp_path, text, overrides=None):
    (tmp_path / "study.toml").write_text(text, encoding="utf-8")
    return Study.load(tmp_path / "study.toml", overrides)


def test_either_unicode_form_has_one_digest_and_its_own_paths(tmp_path):
    digests = set()
    for form in ("NFC", "NFD"):
        overrides = parse_overrides([normalize("NFD", 'sites."Zürich".rows=50')])
        study = load(tmp_path, normalize(form, STUDY), overrides)
        assert study['sites."Zürich".path'].name == normalize(form, "ü.csv")
        digests.add(study.digest)
    assert len(digests) == 1
    with pytest.raises(InputError, match="twice, in two Unicode forms"):
        load(tmp_path, STUDY + normalize("NFD", '"Zürich".rows = 1'))


@pytest.mark.parametrize(
    "text",
    [
        ".".join(["a"] * 40_000) + " = 1",
        "[" + " . ".join(['"a.b"', "'c'"] * 20_000) + "]",
        "a = " + "[" * 100_000 + "]" * 100_000,
        "a = " + "{a = " * 200 + "1" + "}" * 200,
        "rounds = " + "9" * 5000,
    ],
    ids=["key", "table", "arrays", "inline tables", "number"],
)
def test_a_study_that_expands_is_refused(tmp_path, text):
    with pytest.raises(InputError, match="is not TOML"):
        load(tmp_path, text)
