"""Whatever the coordinator sends, one row moves each noised sum by at most its sensitivity.

Both runs are given the same noised values. All that the site then answers must be the same too.
"""

from functools import lru_cache
from itertools import product

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from secure_fed.data.rows import Rows, as_input
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.text_encoder import TextEncoder
from secure_fed.runtime.assembly import site_half
from secure_fed.runtime.broadcasts import StepInput
from tests import texts
from tests.privacy.sites import RESNET, UnlimitedAccount, model_settings, pinned_draws
from tests.slow import slow_except

# Between them, these steps make every release that reads a row, and every kind of training.
STEPS = {
    "copa": {"agreement": ["train", "agreement"], "evaluation": ["evaluation"]},
    "gala": {"centroids": ["centroids"], "update": ["train"], "heads": ["head"]},
}
MODELS = {  # and how many broadcasts each gets
    "mlp": ({"name": "mlp", "width": 8}, 30),
    "cnn": ({"name": "cnn", "width": 8}, 6),
    "cnn, layer norm": ({"name": "cnn", "width": 8, "norm": "layer"}, 3),
    "cnn1d": ({"name": "cnn1d", "width": 8}, 6),
    "spectra": ({"name": "spectra"}, 4),
    "conv4": ({"name": "conv4"}, 3),
    "digit5": ({"name": "digit5", "width": 8}, 2),
    "unet": ({"name": "unet", "width": 2}, 3),
    "text": ({"name": "encoder"}, 4),
    "text, LoRA": ({"name": "encoder", "lora_rank": 2}, 4),
    "resnet18": (RESNET, 6),
    "resnet50": (RESNET | {"name": "resnet50"}, 3),
    "resnet101": (RESNET | {"name": "resnet101"}, 3),
}
TRAINED_RESNETS = [RESNET | {"name": f"resnet{n}", "freeze": "stage3"} for n in (18, 50, 101)]


def cancelling(weights):
    """Huge, with rows that add up to nothing, so that what is left of a sum is its rounding."""
    return 1e8 * (weights - weights.mean(-1, keepdim=True))


def alike(weights):
    """All units nearly the same, so that a norm after them blows up their rounding."""
    return 1e4 * weights[:1] + 1e-2 * weights


CHANGES = {
    "as it is": lambda weights: weights,
    "zero": torch.zeros_like,
    "tiny": lambda weights: 1e-30 * weights,
    "large": lambda weights: 1e10 * weights,
    "huge": lambda weights: 3e38 * weights.sign(),
    "cancelling": cancelling,
    "alike": alike,
}
# A change, and the share of the tensors that get it.
HOSTILITY = st.lists(
    st.tuples(st.sampled_from(list(CHANGES)), st.sampled_from([0.2, 0.5, 1])),
    min_size=1,
    max_size=3,
)
VALUE = st.floats(width=32) | st.floats(-2, 2, width=32)


def broadcast(method, start, hostility, generator):
    head = 20 * method.extractor.initial_head
    if method.terms.data.text:  # its head starts at zero, which would be sure of no row
        head = torch.randn(head.shape, generator=torch.Generator().manual_seed(0))
    model = start | {"head": head, "initial_head": -head, "target_head": head.flip(1)}
    for change, share in hostility:
        for name, value in model.items():
            if torch.rand((), generator=generator) < share:
                model[name] = CHANGES[change](value).nan_to_num()
    return model


def make_rows(config, count, generator):
    shape, y = (count, *config.data.input_shape), torch.arange(count) % 2
    if config.task.has_masks:
        y = torch.randint(-1, 2, (count, *shape[2:]), generator=generator, dtype=torch.int8)
    if config.data.text:
        return Rows(texts.token_rows(count, generator), y)
    if config.data.kind == "images":
        return Rows(torch.randint(256, shape, generator=generator, dtype=torch.uint8), y)
    return Rows(torch.randn(shape, generator=generator), y)


def make_site(config, rows):
    return site_half(config, "a", (rows, rows), UnlimitedAccount(config), None)


def answer(method, rows, step, model):
    """What the site sends, and the sums that it noised on the way."""
    method.rows._train, method.rows._held_out, method.rows._account.sums = rows, rows, {}
    with pinned_draws():
        sent = method.contribute(step, StepInput(2, model, b""), {})
    return sent, {name: torch.cat(parts) for name, parts in method.rows._account.sums.items()}


def steps_of(site):
    """On a frozen network, GALA has no `heads` step."""
    planned = {step.name for step in site.terms.steps} | {"evaluation"}
    return {step: names for step, names in STEPS[site.terms.method].items() if step in planned}


def check_neighbours(method, without, with_, model):
    """Returns how far the row moved each release's sum, in sensitivities."""
    moved = {}
    for step, releases in steps_of(method).items():
        (sent, sums), (sent_with, sums_with) = (
            answer(method, r, step, model) for r in (without, with_)
        )
        torch.testing.assert_close(sent_with, sent, rtol=0, atol=0, equal_nan=True)
        assert list(sums) == list(sums_with) == releases
        for name in releases:
            gap = torch.dist(sums[name], sums_with[name])
            moved[name] = float(gap) / method.rows._account.plan[name].sensitivity
            assert moved[name] <= 1 + 1e-6, name
    return moved


def check_model(model, method_name, broadcasts, count=4):
    config = model_settings(model, {"method": method_name, "copa.confidence": 0.5})
    rows = make_rows(config, count, torch.Generator().manual_seed(0))
    method = make_site(config, rows.take(torch.arange(0)))
    start, reached = method.extractor.state(), set()

    def prepared(rows):
        with pinned_draws():
            return Rows(method.extractor.prepare(rows.x), rows.y)

    without = prepared(rows)

    @lru_cache
    def with_row(values, label):
        x = torch.tensor([values])
        if config.data.text:  # it is longer than any other, so it would change their padding
            x = (x.nan_to_num().clamp(-1, 1) * 8 + 8).int().repeat(1, texts.TOKENS // 4)
        if config.data.kind == "images":  # stripes
            x = (x.nan_to_num().clamp(-1, 1) * 127 + 128).byte().repeat(1, rows.x[0].numel() // 4)
        if config.data.kind == "signals":
            x = x.repeat(1, rows.x[0].numel() // 4)
        return prepared(
            Rows.join([Rows(x.view_as(rows.x[:1]), torch.full_like(rows.y[:1], label)), rows])
        )

    extra = st.tuples(st.tuples(*[VALUE] * 4), st.integers(0, 1))

    @settings(max_examples=broadcasts)
    @example([], ((1.0, -1.0, 0.5, 0.0), 1), 0)
    @given(HOSTILITY, extra, st.integers(0, 2**32))
    def check(hostility, extra, seed):
        hostile = broadcast(method, start, hostility, torch.Generator().manual_seed(seed))
        moved = check_neighbours(method, without, with_row(*extra), hostile)
        reached.update(name for name, share in moved.items() if share > 0)

    check()
    # The comparison is not of zeros.
    assert reached == {name for names in steps_of(method).values() for name in names}


@pytest.mark.parametrize(
    ("name", "method"),
    slow_except(
        product(MODELS, STEPS),
        ("mlp", "gala"),
        *((name, "copa") for name in ("cnn", "cnn1d", "unet", "text, LoRA", "resnet18")),
    ),
)
def test_no_broadcast_lets_a_row_past_its_sensitivity(name, method, unpretrained):
    model, broadcasts = MODELS[name]
    check_model(model, method, broadcasts)


@pytest.mark.slow
@pytest.mark.parametrize("method", STEPS)
@pytest.mark.parametrize("model", TRAINED_RESNETS, ids=lambda model: model["name"])
def test_nor_with_a_resnet_that_is_trained(model, method, unpretrained):
    check_model(model, method, 6)


@pytest.mark.parametrize("method", STEPS)
@pytest.mark.parametrize(
    "model", [{"name": "mlp"}, {"name": "cnn", "width": 8}, {"name": "cnn1d"}], ids=str
)
def test_weights_that_blow_up_rounding_do_not_let_one_row_move_the_others(model, method):
    """Kernels round a batch of one or two rows otherwise than a larger one.

    The added row is NaN, so the sums must not move at all.
    """
    keys = {"method": method, "copa.confidence": 0.5, "privacy.physical_batch_size": 8}
    config = model_settings(model, keys | {"training.augment": method == "copa"})
    rows = make_rows(config, 10, torch.Generator().manual_seed(0))
    rows = Rows(as_input(rows.x), rows.y)
    rows.x[0] = torch.nan
    site = make_site(config, rows)
    hostile = broadcast(site, site.extractor.state(), [], None)
    hostile["extractor.dense.weight"] = alike(hostile["extractor.dense.weight"])
    hostile["extractor.dense.bias"].zero_()
    for count in (2, 4, 9):
        without, with_ = rows.take(torch.arange(1, count)), rows.take(torch.arange(count))
        assert max(check_neighbours(site, without, with_, hostile).values()) < 1e-9


@pytest.mark.parametrize("rank", [None, 2])
def test_under_dp_each_text_passes_the_encoder_alone(rank, monkeypatch):
    """In a shared pass, the longest text would set the others' padding, and so their rounding."""
    config, passes = model_settings({"name": "encoder", "lora_rank": rank}), []
    one_pass, rows = TextEncoder._one_pass, make_rows(config, 7, torch.Generator().manual_seed(1))
    control = Extractor(config)

    def watched(encoder, tokens, mask):
        passes.append(len(tokens))
        return one_pass(encoder, tokens, mask)

    monkeypatch.setattr(TextEncoder, "_one_pass", watched)
    control.features(control.prepare(rows.x))
    assert passes == [7]
    passes.clear()
    site = make_site(config, rows)  # it must not reuse the control's features
    site.extractor.features(site.rows._train.x)
    site.contribute(
        "update", StepInput(1, broadcast(site, site.extractor.state(), [], None), b""), {}
    )
    assert set(passes) == {1}


@pytest.mark.parametrize(
    ("method", "short"),
    [
        ("gala", ["head"]),
        ("copa", ["target_head"]),
    ],
)
def test_a_head_that_lacks_one_rows_class_does_not_decide_whether_the_site_answers(method, short):
    """A site refuses such a broadcast before it reads a row. This is the second line of defence."""
    config = model_settings({"name": "mlp"}, {"method": method, "gala.centroids": "labelled"})
    x = make_rows(config, 6, torch.Generator().manual_seed(0)).x
    with_ = Rows(x, torch.tensor([1, 0, 0, 0, 0, 0]))
    site = make_site(config, with_)
    model = broadcast(site, site.extractor.state(), [], None)
    model |= {name: model[name][:1] for name in short}
    assert check_neighbours(site, with_.take(torch.arange(1, 6)), with_, model)["train"] < 1e-9


class Fussy(nn.Module):
    """It fails on a marked row, and on no rows at all."""

    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(4, 8)

    def forward(self, x):
        assert x.max() < 50
        return self.dense(x.view(len(x), -1))


@pytest.mark.parametrize("method", STEPS)
@pytest.mark.parametrize("others", [0, 4])
@pytest.mark.parametrize(
    ("model", "value"),
    [
        ({"extractor": Fussy}, 300.0),
        ({"extractor": Fussy, "freeze": "all"}, 300.0),
        ({"name": "mlp"}, torch.nan),
        ({"name": "mlp"}, torch.inf),
    ],
    ids=str,
)
def test_a_row_that_fails_adds_nothing_to_any_release(model, value, others, method):
    config = model_settings(model, {"method": method, "copa.confidence": 0.5})
    rows = make_rows(config, others + 1, torch.Generator().manual_seed(0))
    rows.x[0] = value
    site = make_site(config, rows)
    with_, model = site.rows._train, broadcast(site, site.extractor.state(), [], None)
    moved = check_neighbours(site, with_.take(torch.arange(1, others + 1)), with_, model)
    assert max(moved.values()) < 1e-9
