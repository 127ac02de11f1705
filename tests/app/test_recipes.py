"""The method and the network that `init` drafts, and `init --private-target`."""

import re

import numpy as np
import pytest
from PIL import Image

from benchmarks import studies
from secure_fed import Study
from secure_fed.app.drafting.draft import draft_study
from secure_fed.app.drafting.enough_rows import deviation_at
from secure_fed.app.drafting.image_sets import look_at_folder
from secure_fed.app.drafting.stains import differ_in_stain
from secure_fed.privacy.accounting import compose
from tests import examples


def tables(folder):
    paths = [examples.write_csv(folder / f"{n}.csv", examples.table_rows(n)) for n in range(3)]
    return [word for path in paths for word in ("--site", path)] + ["--label", "outcome"]


@pytest.mark.parametrize(
    ("side", "rows", "epsilon", "method", "network"),
    [
        (16, 30, 1, "centroids", "hog"),
        (16, 600, 1, "fedsgd", "hog"),
        (16, 600, 0.1, "centroids", "hog"),
        (70, 30, 1, "centroids", "dinov2-small"),
        (70, 300, 3, "gala", "dinov2-small"),
    ],
)
def test_the_recipe_follows_the_images_and_the_budget(
    tmp_path, side, rows, epsilon, method, network
):
    *sites, target = paths = [tmp_path / f"{number}.npz" for number in range(4)]
    for number, path in enumerate(paths):
        np.savez(path, **examples.bars(number, (side, side), False, count=rows))
    remarks = draft_study(sites, target, None, tmp_path / "study.toml", epsilon=epsilon)
    study = Study.load(tmp_path / "study.toml")
    found = study["method"], study["model.name"], study["privacy.epsilon"], study["privacy.noise"]
    assert found == (method, network, epsilon, "own")
    assert study.compiled.plan.adapts
    assert (
        remarks[0] == f"at ε = {epsilon} the study uses {method} on {network}; its comments say why"
    )
    assert f"about {rows:,} rows a class" in (tmp_path / "study.toml").read_text()
    for other in ("copa", "gala", "fedavg", "centroids", "fedsgd"):
        assert study.replace({"method": other}).compiled.plan.model.name == network


def test_a_table_gets_a_linear_model_that_can_share_its_noise(command, tmp_path):
    status, out, _ = command("init", *tables(tmp_path), "--epsilon", 2)
    assert (status, "fedsgd on linear" in out) == (0, True)
    assert Study.load(
        tmp_path / "study.toml", {"privacy.noise": "shared"}
    ).compiled.plan.shares_noise


@pytest.mark.parametrize("epsilon", ["0", "-1", "nan", "inf"])
def test_a_budget_that_is_none_is_refused(command, tmp_path, epsilon):
    status, _, error = command("init", *tables(tmp_path), "--epsilon", epsilon)
    assert (status, f"--epsilon is {epsilon}; give" in error) == (2, True)
    assert not (tmp_path / "study.toml").exists()


@pytest.mark.parametrize("more", [[], ["--epsilon", 1]])
def test_a_draft_holds_nothing_of_a_private_target(command, tmp_path, more):
    arguments, drafts = ["init", *tables(tmp_path), *more, "--target", "t.csv", "--force"], []
    for extra in ([], [["900", "70", "south", "no"]] * 50):
        examples.write_csv(tmp_path / "t.csv", examples.table_rows(9) + extra)
        for flag in ([], ["--private-target"]):
            assert command(*arguments, *flag)[0] == 0
            drafts.append((tmp_path / "study.toml").read_text())
    assert (drafts[0] == drafts[2], drafts[1] == drafts[3]) == (False, True)
    assert Study.load(tmp_path / "study.toml").compiled.plan.private_target


def photographs(folder, tints, rows=30, side=70):
    """Three sites and a target. `tints(party, rng)` gives a factor for each channel of an image."""
    rng, paths = np.random.default_rng(0), [folder / f"{number}.npz" for number in range(4)]
    for number, path in enumerate(paths):
        arrays = examples.bars(number, (side, side), False, count=rows)
        factors = np.array([tints(number, rng) for _ in range(rows)])[:, None, None]
        np.savez(path, x=(arrays["x"][..., None] * factors).astype(np.uint8), y=arrays["y"])
    return paths


def drafted(paths, **options):
    remarks = draft_study(paths[:3], paths[3], None, paths[0].with_name("s.toml"), **options)
    return Study.load(paths[0].with_name("s.toml")), " ".join(remarks)


def stained(party, rng):
    return np.array([1, 0.9 - 0.15 * party, 0.7]) * rng.uniform(0.5, 1)


@pytest.mark.parametrize(
    ("options", "side", "method", "network"),
    [
        ({}, 70, "copa", "dinov2-small"),
        ({}, 32, "copa", "cnn"),
        ({"private_target": True}, 70, "copa-dg", "dinov2-small"),
        ({"private_target": True, "epsilon": 10}, 70, "fedsgd", "dinov2-small"),
        ({"method": "fedavg"}, 70, "fedavg", "dinov2-small"),
        ({"method": "copa", "epsilon": 3}, 32, "copa", "hog"),
    ],
)
def test_the_network_suits_the_images_whoever_chose_the_method(
    tmp_path, options, side, method, network
):
    study, _ = drafted(photographs(tmp_path, stained, side=side), **options)
    assert (study["method"], study["model.name"]) == (method, network)
    assert study["privacy.epsilon"] == options.get("epsilon")
    assert study.replace({"model.name": "resnet18"}).compiled.plan.model.name == "resnet18"


@pytest.mark.parametrize(
    ("tints", "colour"),
    [
        (stained, "muted"),
        (lambda party, rng: rng.uniform(0.3, 1, 3), None),
        (lambda party, rng: np.array([1, 0.6, 0.7]) / (1 + party), None),
    ],
    ids=["a stain for each party", "colourful photographs", "one stain"],
)
def test_colours_are_muted_only_where_the_parties_stains_differ(tmp_path, tints, colour):
    study, remarks = drafted(photographs(tmp_path, tints))
    assert (study.compiled.plan.model.colour, "differ in tint" in remarks) == (colour, bool(colour))


def test_stains_are_seen_in_folders_of_jpeg_files(tmp_path):
    paths = photographs(tmp_path, stained, rows=12)
    for path in paths:
        with np.load(path) as arrays:
            for number, (image, label) in enumerate(zip(arrays["x"], arrays["y"], strict=True)):
                (own := path.with_suffix("") / f"class{label}").mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(own / f"{number}.jpg")
    assert drafted([path.with_suffix("") for path in paths])[0]["model.colour"] == "muted"


@pytest.mark.parametrize("method", [None, "fedavg"])
@pytest.mark.parametrize("kind", ["table", "images"])
def test_too_few_rows_get_an_epsilon_that_would_do(command, tmp_path, kind, method):
    sites = tables(tmp_path)
    if kind == "images":
        paths = photographs(tmp_path, stained, rows=200, side=16)
        sites = [word for path in paths[:3] for word in ("--site", path)]
    arguments = "init", *sites, *["--method", method] * bool(method), "--force", "--epsilon"
    status, out, _ = command(*arguments, 0.2)
    (enough,) = re.findall(r"too few for ε = 0\.2, .*?; ε = ([\d.]+) or ", out)
    assert (status, "too few" in (tmp_path / "study.toml").read_text()) == (0, False)
    assert "too few" not in command(*arguments, enough)[1]
    assert "too few" in command(*arguments, float(enough) / 4)[1]


def test_rows_that_no_epsilon_suits_are_told_so(tmp_path):
    remarks = drafted(photographs(tmp_path, stained, rows=12), epsilon=1)[1]
    assert re.search(r"about \d+ times the rows would do, .* no ε would", remarks)


@pytest.mark.parametrize("epsilon", [0.1, 1, 10])
def test_the_noise_that_init_reckons_with_is_the_accountants(epsilon):
    assert compose([(deviation_at(epsilon), 1, 1)], 1e-5) == pytest.approx(epsilon, rel=0.02)


@pytest.mark.parametrize(
    ("classes", "options", "method"),
    [
        ((0, 1, 2), {}, "gala"),
        ((0, 1, 2), {"private_target": True}, "centroids"),
        ((0, 1) * 8 + (2,), {}, "centroids"),
    ],
)
def test_gala_is_drafted_under_dp_only_for_even_classes_and_a_target_that_it_may_use(
    tmp_path, classes, options, method
):
    paths = [tmp_path / f"{number}.npz" for number in range(4)]
    for number, path in enumerate(paths):
        np.savez(path, **examples.bars(number, (70, 70), False, classes, count=200))
    assert drafted(paths, epsilon=3, **options)[0]["method"] == method


@pytest.mark.skipif(not (studies.DATA / "blood_cells.tar").exists(), reason="needs real images")
@pytest.mark.parametrize(("target", "differ"), [("jtsc", True), ("cartoon", False)])
def test_real_stains_are_told_from_styles_of_photographs(tmp_path, target, differ):
    others, own = studies.photographs(tmp_path, target)
    parties = [look_at_folder(path, labelled=True) for path in (*others, own)]
    assert differ_in_stain(parties) == differ
