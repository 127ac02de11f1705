import pytest

from secure_fed import InputError, Study
from secure_fed.study.study import parse_overrides


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"runds": 3}, "runds is not a key of a study; did you mean rounds"),
        ({"sites.a.row": 3}, "sites.a.row is not a key of a study; did you mean rows"),
        ({"target.zzz": 3}, "use one of path, dataset, data, share, private, adapt, unseen, rows"),
        ({"rounds": "many"}, "rounds is 'many'; it should be a valid integer"),
        ({"rounds": True}, "valid integer"),
        ({"training": 3}, "it should be a section"),
        ({"training.learning_rate": float("nan")}, "finite"),
        ({"method": "fedprox"}, "use one of .*copa-dg"),
        ({"aggregation.threshold": 2}, "from 3 to 4"),
        ({"model.name": "cnn"}, "does not fit table"),
        ({"sites": {"a": {"rows": 10}}}, "at least 3 sites"),
        ({'sites."../x".rows': 10}, "cannot name a site"),
        ({"sites.A.rows": 10}, "ignoring case"),
        ({"data.columns.outcome.range": [0, 1]}, "holds the label"),
        ({"data.columns.age.range": [5, 1]}, "low below high"),
        ({"target": {"share": True}}, "needs target.rows"),
        ({"training.batch_size": 0}, "training.batch_size is 0"),
        ({"privacy.epsilon": 0}, "greater than 0"),
        ({"privacy.epsilon": -1.0}, "greater than 0"),
        ({"privacy.epsilon": float("nan")}, "greater than 0"),
        ({"privacy.delta": 0}, "greater than 0"),
        ({"privacy.delta": 1}, "less than 1"),
        ({"privacy.epsilon": 1, "sites.a.epsilon": 2}, "may only lower"),
        ({"sites.a.epsilon": 2}, "set privacy.epsilon"),
        ({"format": 3}, "upgrade secure-fed"),
    ],
)
def test_a_mistake_gets_one_line_with_its_fix(table_study, keys, message):
    with pytest.raises(InputError, match=message) as caught:
        table_study.replace(keys)
    assert len(caught.value.problems) == 1


def test_mistakes_are_reported_together(table_study):
    with pytest.raises(InputError) as caught:
        table_study.replace({"runds": 3, "seed": "x", "aggregation.threshold": 9})
    assert len(caught.value.problems) == 3


def test_defaults_follow_the_keys_set_later(image_study):
    assert (image_study["model.norm"], image_study["training.augment"]) == ("hbin", True)
    fedavg = image_study.replace({"method": "fedavg"})
    assert (fedavg["model.norm"], fedavg["training.augment"]) == ("batch", False)


def test_igd_is_off_for_images_under_dp(image_study):
    gala = image_study.replace({"method": "gala", "privacy.epsilon": 3})["gala"]
    assert gala["igd_weight"] == gala["balance_weight"] == 0


def test_the_digest_covers_settings_but_not_local_keys(table_study):
    local = {"sites.a.path": "elsewhere.csv", "device": "cpu", "training.momentum": 0.9}
    assert table_study.replace(local).digest == table_study.digest
    assert table_study.replace({"sites.a.rows": 11}).digest != table_study.digest


def test_paths_start_at_the_study_file(table_study, tmp_path):
    (tmp_path / "moved").mkdir()
    copy = tmp_path / "moved" / "study.toml"
    copy.write_text((tmp_path / "study.toml").read_text().replace(f"{tmp_path}/", ""))
    assert Study.load(copy)["sites.a.path"] == tmp_path / "moved" / "a.csv"


def test_set_reads_toml_values_and_bare_words():
    typed = ["rounds=3", "method=copa-dg", "target.share=true", "data.classes=[0, 1]"]
    assert list(parse_overrides(typed).values()) == [3, "copa-dg", True, [0, 1]]
    with pytest.raises(InputError, match="KEY=VALUE"):
        parse_overrides(["rounds"])
