"""A study of text, from `init` to `export`, on a tiny encoder."""

import csv
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from benchmarks import reviews, studies
from benchmarks.parties import Deployment
from secure_fed import InputError, draft, load_model
from secure_fed.app.drafting.draft import draft_study
from secure_fed.data.read import read
from secure_fed.learning.extractor import Extractor
from secure_fed.study.study import Study
from tests import examples, texts
from tests.simulation.recording import metrics_of

EXAMPLE = Path(__file__).parents[2] / "examples" / "text.sh"


def commands_of_example(*arguments):
    """The example's commands, as its shell gives them, so that they can run in this process."""
    script = (
        f'secure_fed() {{ echo "$@"; }}\n{EXAMPLE.read_text().replace("secure-fed", "secure_fed")}'
    )
    said = subprocess.run(["sh", "-c", script, "sh", *arguments], check=True, capture_output=True)
    return [shlex.split(line) for line in said.stdout.decode().splitlines()]


def test_the_example_learns_and_no_word_reaches_a_study_a_log_or_a_page(command, tmp_path):
    encoder = shutil.copytree(texts.tiny_encoder(), tmp_path / "encoder")
    files, said = texts.write_notes(tmp_path, 300), ""
    lines = commands_of_example(*files, "note", "state", tmp_path / "out", "--encoder", encoder)
    lines += [
        ["plan", "out/study.toml"],
        ["audit", "out/run", "--study", "out/study.toml"],
        ["doctor", "out/study.toml", "--data", "a.csv"],
    ]
    for line in lines:
        status, out, err = command(*line)
        assert status == 0, err
        said += out + err
    shutil.rmtree(encoder)  # the model's file is enough from here on
    assert command("evaluate", "out/run", "target.csv", "--out", "out/scores")[0] == 0
    with (tmp_path / "out/predictions.csv").open() as file:
        found = [row["prediction"] for row in csv.DictReader(file)]
    right = sum(a == b for a, (_, b) in zip(found, texts.note_rows(3, 300)[1:], strict=True))
    assert right / 300 == pytest.approx(metrics_of(tmp_path / "out/scores")["accuracy"])
    assert right / 300 > 0.9
    assert "data:image" in (tmp_path / "out/run/report.html").read_text()
    assert not texts.words_in(said.encode())
    for path in (tmp_path / "out").rglob("*"):
        # A model holds the encoder's whole vocabulary, whichever words the sites have used.
        if path.is_file() and "model" not in path.stem.split("-")[-1:]:
            assert not texts.words_in(re.sub(rb'data:image[^"]*', b"", path.read_bytes())), path


def test_lora_uploads_its_adapters_alone(tmp_path):
    study = texts.text_study(tmp_path, 32)
    examples.run(study, tmp_path / "run", {"model.lora_rank": 4, "training.learning_rate": 0.003})
    plan = study.replace({"model.lora_rank": 4}).compiled.plan
    assert plan.main_step.size == 2 * 2 * 4 * 32 + 2 * 33
    assert metrics_of(tmp_path / "run")["accuracy"] > 0.9
    model = load_model(tmp_path / "run")
    assert all(v.any() for name, v in model.state_dict().items() if "lora_B" in name)


def test_texts_in_a_list_or_a_data_frame_read_as_a_file_does(tmp_path):
    import pandas

    parties = {name: texts.note_rows(seed)[1:] for seed, name in enumerate("abc")}
    sites = {name: tuple(map(list, zip(*rows, strict=True))) for name, rows in parties.items()}
    sites["c"] = pandas.DataFrame(parties["c"], columns=["note", "state"])
    options = {"text": "note", "label": "state", "encoder": texts.tiny_encoder()}
    examples.run(draft(sites, **options), tmp_path / "run", {"rounds": 1})
    model, notes = load_model(tmp_path / "run"), ["rosy, zestful quince", "", "queasy wheezy"]
    file = examples.write_csv(tmp_path / "new.csv", [["note"], *([note] for note in notes)])
    expected = model.predict(file)
    assert [model.classes[n] for n in expected.argmax(1)[::2]] == ["well", "ill"]
    with_gap = pandas.Series([note or None for note in notes], name="note")
    for given in (notes, with_gap, with_gap.to_frame(), model.read(notes).clone()):
        torch.testing.assert_close(model.predict(given), expected)
    with pytest.raises(InputError, match=r"^this string names no file; .* texts in a list$"):
        model.predict("rosy " * 100)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("model.pt2", {"model.lora_rank": 2}),
        pytest.param("model.pt2", {}, marks=pytest.mark.slow),
        pytest.param("model.onnx", {}, marks=pytest.mark.slow),
        pytest.param("model.onnx", {"model.lora_rank": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_an_exported_model_brings_its_tokenizer(name, keys, command, tmp_path):
    import tokenizers

    keys = keys | {"rounds": 1, "method": "fedavg", "model.encoder.prefix": "thimble, "}
    examples.run(texts.text_study(tmp_path, 32), tmp_path / "run", keys)
    assert command("export", "run", "--out", name)[0] == 0
    if name == "model.pt2":
        files = {"secure-fed.json": "", "tokenizer.json": ""}
        program = torch.export.load(tmp_path / name, extra_files=files).module()
    else:
        import onnxruntime

        session = onnxruntime.InferenceSession(tmp_path / name)
        files = session.get_modelmeta().custom_metadata_map
    prefix = json.loads(files.get("secure-fed.json") or files["secure-fed"])["prefix"]
    tokenizer = tokenizers.Tokenizer.from_str(files["tokenizer.json"])
    tokenizer.enable_padding()
    batch = tokenizer.encode_batch([prefix + note for note, _ in texts.note_rows(3, 32)[1:]])
    ids, mask = torch.tensor([(each.ids, each.attention_mask) for each in batch]).unbind(1)
    if name == "model.pt2":
        found = program(ids, mask).double().softmax(1)
    else:
        feeds = {"input_ids": ids.numpy(), "attention_mask": mask.numpy()}
        found = torch.from_numpy(session.run(None, feeds)[0])
    expected = load_model(tmp_path / "run").predict("target.csv")
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_a_deployment_gives_each_site_a_model_and_tells_it_what_was_cut(command, tmp_path):
    texts.text_study(tmp_path)
    examples.write_csv(tmp_path / "a.csv", [*texts.note_rows(0), ["queasy " * 40, "ill"]])
    deployment = Deployment(tmp_path / "study.toml", {"rounds": 2, "privacy.epsilon": 8})
    status, out, _ = command("doctor", "study.toml", "--data", "a.csv")
    assert (status, "1 of 61 texts have over 24 tokens" in out) == (0, True)
    for site in deployment.sites:
        deployment.start(site)
    assert set(deployment.run().values()) == {0}
    assert load_model(deployment.out("a")).predict(["queasy wheezy"]).shape == (1, 2)
    assert command("audit", deployment.out("a"))[0] == 0
    for path in deployment.out("a").rglob("*"):
        if path.suffix in (".log", ".sqlite", ".json"):
            assert not texts.words_in(path.read_bytes()), path


@pytest.mark.slow
def test_a_sweep(command, tmp_path):
    texts.text_study(tmp_path)
    sweep = "sweep", "study.toml", "--epsilon", "3", "--seeds", "1", "--out", "sweep"
    status, out, err = command(*sweep, "--set", "rounds=2")
    assert status == 0, err
    assert (tmp_path / "sweep/report.html").exists(), out


@pytest.mark.slow
def test_the_default_encoder_from_the_hub_tells_praise_from_blame(tmp_path):
    things = ["kettle", "novel", "hotel", "camera", "film", "sofa", "phone", "course"]
    said = {
        "good": ["I love this {}.", "An excellent {}!"],
        "bad": ["I hate this {}.", "An awful {}!"],
    }
    rows = [(form.format(t), label) for t in things for label, own in said.items() for form in own]
    study = draft(
        dict.fromkeys("abc", tuple(map(list, zip(*rows, strict=True)))), text="review", event="good"
    )
    examples.run(study, tmp_path / "run", {"rounds": 2})
    model = load_model(tmp_path / "run")
    found = model.predict(["A wonderful, sturdy bicycle.", "It broke at once. Terrible."]).argmax(1)
    assert [model.classes[n] for n in found] == ["good", "bad"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"]
)
def test_another_encoder_from_the_hub_gives_what_transformers_gives(name, tmp_path):
    from transformers import AutoModel, AutoTokenizer

    sites, out = texts.write_notes(tmp_path)[:3], tmp_path / "study.toml"
    draft_study(sites, None, "state", out, text="note", encoder=name)
    plan = Study.load(out).compiled.plan
    rows = read(sites[0], plan.data, "required").as_tensors()
    ours = Extractor(plan).front.encoder.pooled(rows.x[:1])
    tokens = AutoTokenizer.from_pretrained(name)(texts.note_rows(0)[1][0], return_tensors="pt")
    theirs = AutoModel.from_pretrained(name)(tokens["input_ids"])[0].mean(1)
    torch.testing.assert_close(ours, theirs.detach(), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.skipif(not (studies.DATA / "reviews").is_dir(), reason="the reviews are not here")
@pytest.mark.parametrize("method", ["copa", "gala"])
def test_lora_on_the_default_encoder_uploads_little_more_than_it_trains(method, record_property):
    sent, trainable = reviews.lora_bytes(method)
    record_property("bytes", (sent, trainable))
    assert trainable == 4 * (12 * 2 * 2 * 8 * 384 + 2 * 385)
    assert trainable < sent < 1.1 * trainable


LORA, DP = {"model.lora_rank": 2, "training.learning_rate": 0.003}, {"privacy.epsilon": 8}


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        *({"method": each} for each in (*examples.METHODS, "fedsgd", "centroids")),
        {"method": "copa", "target.share": True},
        {"method": "copa", "target.share": True} | LORA,
        {"method": "gala"} | LORA,
        {"method": "gala"} | DP,
        {"method": "copa"} | DP | LORA,
        {"method": "gala"} | DP | LORA,
        {"method": "fedsgd", "model.lora_rank": 2} | DP,
    ],
    ids=str,
)
def test_every_method_learns_from_text(keys, tmp_path):
    examples.run(texts.text_study(tmp_path, 120), tmp_path / "run", keys)
    assert metrics_of(tmp_path / "run")["accuracy"] > 0.85


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "score", "least"),
    [
        ({"label": "dose", "task": "regression"}, "r2", 0.5),
        ({"label": ["state", "fever"], "event": ["ill", "yes"]}, "auc", 0.9),
        ({"label": "state", "time": "days", "event": "ill"}, "concordance", 0.7),
    ],
    ids=["regression", "multilabel", "survival"],
)
def test_every_task_learns_from_text_with_the_patient_as_the_unit(options, score, least, tmp_path):
    paths = texts.write_notes(tmp_path)
    for seed, path in enumerate(paths):
        rows = [["note", "state", "dose", "fever", "days", "patient"]]
        for n, (note, state) in enumerate(texts.note_rows(seed, 120)[1:]):
            ill, fever = state == "ill", "yes" if "feverish" in note else "no"
            rows.append(
                [note, state, 5 * ill + n / 100, fever, 200 - 150 * ill + n, f"{seed}-{n // 2}"]
            )
        examples.write_csv(path, rows)
    options = options | {"text": "note", "encoder": str(texts.tiny_encoder()), "patient": "patient"}
    draft_study(paths[:3], paths[3], out=tmp_path / "study.toml", **options)
    study = Study.load(tmp_path / "study.toml")
    assert (study.compiled.plan.unit, study["sites.a.rows"]) == ("patient", 60)
    examples.run(study, tmp_path / "run", {"rounds": 3})
    assert metrics_of(tmp_path / "run")[score] > least
