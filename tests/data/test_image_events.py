"""The positive class of images follows from the names' meaning, and never from the alphabet."""

import numpy as np
import pytest
from PIL import Image

from secure_fed import Study
from secure_fed.data.read import read

LAYOUTS = {"folders": ("{}", "t"), "arrays": ("{}.npz", "t.npz")}
LAYOUTS |= {"tables": ("{}.csv", "t.csv"), "folders and a table": ("{}", "t.csv")}


@pytest.fixture(params=LAYOUTS)
def init(request, tmp_path, command):
    """Runs `init` on images whose shade is their class's place in `names`, times 100."""

    def run(names, *options):
        places = np.arange(60) % len(names)
        x = np.uint8(np.ones((60, 4, 4)) * 100 * places[:, None, None])
        for party in "abct":
            lines = [
                (f"{party}/{names[place]}/{n}.png", names[place]) for n, place in enumerate(places)
            ]
            for (name, _), pixels in zip(lines, x, strict=True):
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(tmp_path / name)
            (tmp_path / f"{party}.csv").write_text(
                "\n".join(["file,finding", *map(",".join, lines)])
            )
            np.savez(tmp_path / party, x=x, y=np.array(names)[places])
        site, target = LAYOUTS[request.param]
        sites = [part for name in "abc" for part in ("--site", site.format(name))]
        return command("init", *sites, "--target", target, *options)

    return run


def positive_shades():
    study = Study.load("study.toml")
    rows = read(study["sites.a.path"], study.compiled.settings.data, "required")
    assert len(rows.y) == 60
    return set(np.unique(rows.x[rows.y == 1]).tolist())


@pytest.mark.parametrize(
    "names", [("abnormal", "normal"), ("COVID", "non-COVID"), ("PNEUMONIA", "NORMAL")]
)
def test_a_plain_event_is_taken_and_printed(init, names):
    status, out, _ = init(names)
    assert (status, positive_shades()) == (0, {0})
    assert f"{names[0]!r} is the event" in out


@pytest.mark.parametrize("names", [("adeno", "squamous"), ("adeno", "small", "squamous")])
def test_any_other_is_asked_for(init, names):
    if len(names) == 2:
        status, _, error = init(names)
        assert (status, "--event" in error) == (2, True)
    assert init(names, "--event", "adeno")[0] == 0
    assert positive_shades() == {0}


def test_a_targets_batches_are_not_the_other_class(init, tmp_path):
    init(("adeno", "small", "squamous"), "--event", "adeno")
    (tmp_path / "new/batch").mkdir(parents=True)
    Image.new("L", (4, 4)).save(tmp_path / "new/batch/1.png")
    data = Study.load("study.toml").compiled.settings.data
    assert read(tmp_path / "new", data, "optional").y.tolist() == [-1]
