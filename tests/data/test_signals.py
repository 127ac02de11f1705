"""Files of signals and embeddings, as `init` drafts them and as a party reads them."""

import numpy as np
import pytest
import torch

from secure_fed import InputError, Study, plugins
from secure_fed.app.drafting.array_kinds import kind_of_arrays
from secure_fed.data.read import read
from secure_fed.study.keys.data_keys import Data
from tests import examples
from tests.signals import drafted, windows, write_parties

DATA = Data(
    kind="signals", shape=[3, 48], classes=["normal", "abnormal"], centres=[0, 1, 2], scales=[0.7]
)
RNG = np.random.default_rng(0)


def rows_from(folder, data=DATA, labels="required", **arrays):
    np.savez(folder / "site.npz", **windows(0) | arrays)
    return read(folder / "site.npz", data, labels)


def walk(*shape):
    return np.random.default_rng(1).normal(size=shape).cumsum(-1)


KINDS = {
    "sensors": (walk(30, 12, 125).astype("f2"), "signals"),
    "channels last": (walk(30, 9, 128).transpose(0, 2, 1), "signals"),
    "one lead": (walk(30, 187), "signals"),
    "one lead from 0 to 1": (np.sin(walk(30, 187) / 5) ** 2, "signals"),
    "white noise with an axis of channels": (RNG.normal(size=(30, 2, 200)), "signals"),
    "counts of a converter": ((100 * walk(30, 12, 1000)).astype("i2"), "signals"),
    "an extra axis": (walk(30, 1, 22, 256), "signals"),
    "embeddings": (RNG.normal(size=(30, 384)) + RNG.normal(size=384), "tensors"),
    "pooled embeddings": (RNG.normal(size=(30, 512)).clip(0), "tensors"),
    "a few features": (walk(30, 10), "tensors"),
    "bytes": (examples.bars(0, (16, 40), False)["x"], "images"),
    "standardised pixels": (examples.bars(0, (28, 28), False)["x"] / 64 - 2, "images"),
    "colour": (RNG.normal(size=(30, 3, 16, 80)), "images"),
    "flattened images": (examples.bars(0, (28, 28), False)["x"].reshape(36, -1), None),
    "a short EEG or a wide image": (walk(30, 64, 160), None),
    "a square EEG": (walk(30, 64, 64), None),
    "lines of text or bytes of a sensor": (examples.bars(0, (16, 128), False)["x"], None),
}


@pytest.mark.parametrize("name", KINDS)
def test_init_tells_the_kind_or_asks(tmp_path, name):
    (x, kind), path = KINDS[name], tmp_path / "site.npz"
    np.savez(path, X=x)
    if kind:
        assert kind_of_arrays(path, None) == kind
    else:
        with pytest.raises(InputError, match=r"site\.npz: x has shape .* give --kind signals"):
            kind_of_arrays(path, None)
    assert kind_of_arrays(path, "signals") == "signals"


def test_the_draft_states_its_guesses_and_needs_a_review(tmp_path):
    study, remarks = drafted(write_parties(tmp_path))
    plan = study.compiled.plan
    assert (plan.method, plan.model.name, plan.model.norm) == ("copa", "cnn1d", "hbin")
    assert (plan.data.shape, plan.data.centres) == ([3, 48], [0, 1, 2])
    assert plan.data.scales == [0.7] * 3
    assert "3 channels and 48 steps" in remarks
    assert plan.data.is_unreviewed
    assert drafted(write_parties(tmp_path), epsilon=3)[0].compiled.plan.model.name == "spectra"


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.transpose(0, 2, 1),
        lambda x: np.asfortranarray(x).astype(">f8"),
        lambda x: x[:, None],
        lambda x: x.astype("f2"),
        lambda x: (x * 1e4).astype("f2"),  # whose squares overflow a float16
        lambda x: x * 1e-12,
        lambda x: (x * 1e3 + 30_000).astype("u2"),
    ],
)
def test_any_layout_type_and_units_give_the_same_rows(tmp_path, change):
    def rows(change):
        paths = write_parties(tmp_path, lambda own, _: own | {"x": change(own["x"])})
        return read(paths[0], drafted(paths)[0].compiled.plan.data, "required").x

    torch.testing.assert_close(rows(change), rows(lambda x: x), atol=0.01, rtol=0)


def test_neither_the_target_nor_a_wild_window_moves_the_scales(tmp_path):
    def change(own, number):
        own["x"][0] = 9999
        return own | {"x": own["x"] * (3 if number == 3 else 1)}

    data = drafted(write_parties(tmp_path, change))[0].compiled.plan.data
    assert (data.centres, data.scales) == ([0, 1, 2], [0.7] * 3)


@pytest.mark.parametrize("odd", [1, 3])
def test_a_party_in_other_units_is_named_unless_each_window_is_scaled(tmp_path, odd):
    paths = write_parties(tmp_path, lambda own, n: own | {"x": own["x"] * (9.8 if n == odd else 1)})
    with pytest.raises(InputError, match=f"{paths[odd].name}: the values of channels 0, 1, 2"):
        drafted(paths)
    data = drafted(paths, scaling="window")[0].compiled.plan.data
    assert not data.is_unreviewed
    plain = rows_from(tmp_path, data, x=windows(odd)["x"]).x
    torch.testing.assert_close(read(paths[odd], data, "required").x, plain)


def test_a_site_refuses_other_units_and_a_target_is_warned(tmp_path, caplog):
    x = windows(0)["x"] * 1000
    with pytest.raises(InputError, match=r"site\.npz: .* as if in other units"):
        rows_from(tmp_path, x=x)
    rows_from(tmp_path, labels="ignored", x=x)
    assert "as if in other units" in caplog.text


def test_gaps_are_filled_and_counted(tmp_path, caplog):
    x = np.tile(np.arange(48.0) / 10, (40, 3, 1))
    expected = rows_from(tmp_path, x=x).x
    x[0, 0, 10:20] = x[1, 1] = x[2, :, 45:] = np.nan
    expected[1, 1], expected[2, :, 45:] = 0, expected[2][:, [43, 42, 41]]
    torch.testing.assert_close(rows_from(tmp_path, x=x).x, expected)
    assert "3 of 40 windows have gaps" in caplog.text
    dataset = plugins.name_of([(row.T, "normal") for row in x])
    torch.testing.assert_close(read(dataset, DATA, "required").x, expected)


def with_value(value):
    x = windows(0)["x"]
    x[7] = value
    return x


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (with_value(np.nan), r"x\[7\] is all NaN"),
        (with_value(np.inf), r"x\[7\] has an infinite value"),
        (windows(0, steps=50)["x"], r"shape \[3, 50\], not \[3, 48\]; cut or resample"),
        (windows(0, channels=2)["x"], r"shape \[2, 48\], not \[3, 48\]"),
        (np.array([np.ones((48 + n, 3)) for n in range(40)], object), "rows of unequal length"),
        (windows(0)["x"].astype(complex), "save real numbers"),
        (windows(0)["x"][:30], "one label for each of the 30"),
    ],
)
def test_bad_windows_are_refused_by_file(tmp_path, x, message):
    with pytest.raises(InputError, match=rf"site\.npz.*{message}"):
        rows_from(tmp_path, x=x)
    with pytest.raises(InputError, match=rf"a\.npz.*{message}"):
        drafted(write_parties(tmp_path, lambda own, n: own if n else own | {"x": x}))


def test_the_axis_of_channels_is_asked_for_if_it_is_not_plain(tmp_path):
    paths = write_parties(tmp_path, channels=40, steps=30)
    with pytest.raises(InputError, match="give --channels"):
        drafted(paths, kind="signals")
    assert drafted(paths, kind="signals", channels=40)[0].compiled.plan.data.shape == [40, 30]


def test_an_array_names_the_patients_and_another_the_rows(tmp_path):
    more = {"Subject": np.arange(40) // 2, "id": np.arange(40) + 100}
    paths = write_parties(tmp_path, lambda own, n: own if n == 3 else own | more)
    plan = drafted(paths)[0].compiled.plan
    assert (plan.unit, plan.sites["a"].rows, plan.data.id) == ("patient", 20, "id")
    assert plan.training.epochs == 13  # for 40 windows, and not for 20 patients
    patients = read(paths[0], plan.data, "required").patients
    assert len(np.unique(patients)) == 20
    assert np.array_equal(patients[::2], patients[1::2])
    assert read(paths[3], plan.data, "optional").patients is None
    with pytest.raises(InputError, match=r"target\.npz has no array 'subject'"):
        read(paths[3], plan.data, "required")


def test_embeddings_share_one_scale_unless_their_features_differ(tmp_path):
    def data_for(units):
        def change(own, number):
            return own | {"x": np.random.default_rng(number).normal(size=(40, 64)) * units}

        return drafted(write_parties(tmp_path, change))[0].compiled.plan.data

    data = data_for(0.05)
    assert (data.kind, data.shape, data.scales) == ("tensors", [64], [0.05])
    data = data_for(np.logspace(-3, 3, 64))
    spreads = read(tmp_path / "a.npz", data, "required").x.std(0)
    assert 0.5 < spreads.min() < spreads.max() < 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data.scales": [1.0, 2.0]}, "one for each of the 3"),
        ({"data.shape": [3, 4]}, r"give \[channels, steps\]"),
        ({"data.scaling": "window"}, "data.centres is for"),
        ({"model.name": "cnn"}, "does not fit signals"),
        ({"data.kind": "tensors", "model.name": "cnn1d"}, "does not fit tensors"),
    ],
)
def test_keys_that_do_not_fit_are_refused(keys, message):
    data = DATA.model_dump(exclude_unset=True)
    with pytest.raises(InputError, match=message):
        Study({"data": data, "sites": {name: {"rows": 40} for name in "abc"}}).replace(keys)
