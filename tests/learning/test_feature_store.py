"""The features that a node keeps between studies are never stale, and never stop a run."""

import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from secure_fed import Study
from secure_fed.learning import encoded_rows, extractor, feature_store
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.feature_store import FeatureStore, keeping_features
from secure_fed.learning.networks import Network
from secure_fed.privacy.extractor import PrivateExtractor
from tests import texts

MB = 10**6
DATA = {"kind": "images", "classes": ["a", "b"], "image_size": 28}
SITES = {name: {"rows": 60} for name in "abc"}
STUDY = Study({"data": DATA, "sites": SITES, "model": {"name": "dinov2-small"}})


@pytest.fixture(autouse=True)
def roomy_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**12))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "features.sqlite"


@pytest.fixture
def x():
    return torch.randint(1, 256, (12, 3, 28, 28), dtype=torch.uint8)


@pytest.fixture
def site(monkeypatch, file):
    """Prepares rows as a node's run does. It returns how many of them met the encoder."""
    seen, front = set(), torch.nn.Identity()

    def encode(rows):
        seen.update(row.numpy().tobytes() for row in rows if row.min() > -1)  # not blank ones
        return rows.flatten(1)[:, :384].clone()

    front.forward = encode
    network = Network(front, torch.nn.Sequential(), 384)
    monkeypatch.setattr(extractor, "build_network", lambda *_, **__: network)

    def run(x, keys=None, kind=Extractor, scope="scans", most=MB, how="prepare_own"):
        seen.clear()
        with keeping_features(file, most, scope):
            found = getattr(kind(STUDY.replace(keys or {}).compiled.plan), how)(x)
        assert found.equal(x.flatten(1)[:, :384].float() / 127.5 - 1)
        return len(seen)

    run.front = front
    return run


@pytest.mark.parametrize("kind", [Extractor, PrivateExtractor])
def test_a_second_study_encodes_only_the_rows_that_are_new(site, x, file, monkeypatch, kind):
    monkeypatch.setattr(encoded_rows, "_ROWS_AT_A_TIME", 5)
    assert site(torch.cat([x[:9], x[:2]]), kind=kind) == 9
    assert file.stat().st_mode & 0o777 == 0o600
    assert site(x[:9].flip(0), {"rounds": 3, "seed": 1, "evaluation.holdout": 0.3}, kind) == 0
    x[4, 2, 27, 27] = x[4, 2, 27, 27] % 255 + 1
    assert site(x, kind=kind) == 3 + 1
    assert site(x[:0], kind=kind) == 0


@pytest.mark.parametrize(
    "change",
    [
        {"keys": {"model.sha256": "0" * 64}},
        {"keys": {"model.colour": "muted"}},
        {"keys": {"precision": "mixed"}},
        {"keys": {"data.window": [0, 100]}},
        {"scope": "another data set"},
    ],
    ids=str,
)
def test_nothing_is_shared_between_encoders_or_data_sets(site, x, change):
    assert [site(x), site(x, **change), site(x), site(x, **change)] == [12, 12, 0, 0]


def test_each_key_of_a_text_encoder_is_in_the_key(file):
    study = Study({"data": texts.data_keys(), "sites": SITES, "model": texts.model_keys()})
    x = texts.token_rows(4, torch.default_generator)
    for keys in ({}, {"model.encoder.pooling": "first"}, {"model.encoder.prefix": "rosy "}):
        ours = Extractor(study.replace(keys).compiled.plan)
        wanted = ours.prepare(x)
        with keeping_features(file, MB, "notes"):
            assert ours.prepare_own(x).equal(wanted)


def test_dp_takes_only_features_that_were_computed_apart(site, x):
    kinds = Extractor, PrivateExtractor, PrivateExtractor, Extractor
    assert [site(x, kind=kind) for kind in kinds] == [12, 12, 0, 0]


def test_rows_that_another_party_sent_neither_read_nor_fill_the_store(site, x):
    assert [site(x, how="prepare"), site(x), site(x, how="prepare")] == [12, 12, 12]


def test_a_users_network_is_never_kept(site, x, file):
    plan = STUDY.compiled.plan
    own = replace(plan, model=plan.model.model_copy(update={"extractor": "lab:network"}))
    assert site(x, kind=lambda _: Extractor(own)) == 12
    assert not file.exists()


def test_a_row_that_failed_under_dp_is_tried_again(site, x, file):
    encode, x[3] = site.front.forward, 255
    site.front.forward = lambda rows: 1 / 0 if rows.amin((1, 2, 3)).max() == 1 else encode(rows)
    with keeping_features(file, MB, "scans"):
        failed = PrivateExtractor(STUDY.compiled.plan).prepare_own(x).isnan().any(1)
    assert failed.nonzero().tolist() == [[3]]
    site.front.forward = encode
    assert site(x, kind=PrivateExtractor) == 1


@pytest.mark.parametrize("damage", ["value = zeroblob(1536)", "value = NULL", "is_apart = 1"])
def test_a_damaged_entry_is_encoded_again(site, x, file, damage):
    site(x)
    with closing(sqlite3.connect(file)) as opened, opened:
        opened.execute(f"UPDATE features SET {damage} WHERE id = 2")
    assert [site(x), site(x)] == [1, 0]


@pytest.mark.parametrize("kept", [10, 20_000])
def test_a_damaged_file_is_begun_anew(site, x, file, caplog, kept):
    site(x)
    file.write_bytes(file.read_bytes()[:kept].ljust(file.stat().st_size, b"x"))
    assert [site(x), site(x)] == [12, 0]
    assert caplog.text.count("is damaged") == 1


def test_a_run_goes_on_without_a_file_that_stays_locked(site, x, file, caplog, monkeypatch):
    monkeypatch.setattr(feature_store, "_SECONDS_TO_WAIT", 0)
    site(x)
    with closing(sqlite3.connect(file)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert site(x) == 12
    assert (site(x), caplog.text.count("goes on without it")) == (0, 1)


def test_nothing_is_kept_on_a_full_disk_or_with_a_size_of_zero(site, x, file, monkeypatch):
    assert [site(x), site(x, most=0), file.exists()] == [12, 12, False]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=900 * MB))
    assert [site(x), site(x)] == [12, 12]


def entries(name, count):
    return {f"{name}{number}".encode(): os.urandom(1536) for number in range(count)}


def test_the_file_keeps_to_its_size_and_drops_what_was_used_least_lately(file):
    old, used, new = entries("old", 250), entries("used", 250), entries("new", 250)
    for values in (used, old):
        FeatureStore(file, MB, "").put(values, is_apart=True)
    assert FeatureStore(file, MB, "").get([*used], only_apart=True) == used
    (store := FeatureStore(file, MB, "")).put(new, is_apart=True)
    assert store.get([*used, *new], only_apart=True) == used | new
    assert 0.9 * MB < file.stat().st_size <= MB
    FeatureStore(file, MB // 4, "").get([], only_apart=True)
    assert file.stat().st_size <= MB // 4


def test_a_data_set_that_does_not_fit_keeps_its_first_rows(file):
    parts, hits = [entries(name, 200) for name in "abcde"], []
    for _ in range(2):
        store = FeatureStore(file, MB, "")
        for part in parts:
            hits.append(len(found := store.get([*part], only_apart=False)))
            store.put({key: part[key] for key in part if key not in found}, is_apart=False)
    assert hits[:7] == [0] * 5 + [200] * 2


def test_runs_at_once_lose_nothing(file, caplog):
    parts = [entries(f"{number}-", 20) for number in range(8)]
    with ThreadPoolExecutor(4) as pool:
        [*pool.map(lambda part: FeatureStore(file, MB, "").put(part, is_apart=True), parts)]
    for part in parts:
        assert FeatureStore(file, MB, "").get([*part], only_apart=True) == part
    assert not caplog.text


def test_a_run_that_dies_as_it_writes_leaves_the_earlier_entries(file, tmp_path):
    store, first = FeatureStore(file, 10 * MB, ""), entries("first", 20)
    store.put(first, is_apart=True)
    (left := tmp_path / "left").mkdir()
    with store._transaction() as writing:
        writing.execute("PRAGMA cache_size = 1")  # so that half of the change is in the file
        writing.execute("UPDATE features SET value = zeroblob(50000)")
        for each in tmp_path.glob("features.*"):
            assert each.stat().st_mode & 0o777 == 0o600
            shutil.copy(each, left)
    assert len([*left.iterdir()]) == 2
    assert FeatureStore(left / file.name, MB, "").get([*first], only_apart=True) == first
