"""What one row gives depends on no other row, even where a kernel's result does on the batch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from secure_fed.data.rows import Rows
from secure_fed.errors import InputError
from secure_fed.privacy.fixed_batches import FixedBatches
from secure_fed.privacy.randomness import SecureRandom
from tests.privacy.sites import pinned_draws


def rounds_by_batch(batch, wanted, generator):
    """It shows all that a kernel's rounding may depend on, and fails on a negative row."""
    if (batch.x < 0).any():
        raise ValueError(f"the secret is {batch.x.min()}")
    size, draws = len(batch), torch.rand(len(batch), generator=generator)
    return torch.stack([batch.x, torch.arange(size), torch.full((size,), size), draws], 1)[wanted]


def results(values, slots=4):
    rows = Rows(torch.tensor(values).float(), torch.zeros(len(values)))
    batches = FixedBatches(slots).run(rounds_by_batch, rows, torch.arange(len(values)))
    pairs = [pair for i, found in batches for pair in zip(i.tolist(), found.tolist(), strict=True)]
    return [found for _, found in sorted(pairs)]


@given(st.lists(st.integers(-2, 20), max_size=20), st.integers(-2, 2))
def test_one_more_row_changes_nothing_for_the_others_even_if_it_raises(values, extra):
    with pinned_draws():
        without, with_ = results(values), results([extra, *values])
    assert with_[extra >= 0 :] == without
    assert [found[0] for found in without] == [value for value in values if value >= 0]


def test_a_rows_lane_says_nothing_of_another_rows():
    slots = torch.tensor([[int(found[1]) for found in results([1, 2], 2)] for _ in range(400)])
    assert (2 * slots[:, 0] + slots[:, 1]).bincount().tolist() == pytest.approx([100] * 4, abs=55)


def test_a_failure_is_logged_once_and_without_the_rows_values(caplog):
    results([-7, 1, -7])
    assert [record.getMessage() for record in caplog.records] == [
        "the model raised ValueError on a row; under DP, such a row counts as zero"
    ]


def test_augmentation_draws_from_a_whole_state_and_not_from_a_32_bit_seed():
    state, generator = SecureRandom().generator_state(), torch.Generator()

    def draws():
        generator.set_state(state)
        return torch.rand(1000, generator=generator)

    first = draws()
    assert first.mean() == pytest.approx(0.5, abs=0.07)
    assert torch.equal(draws(), first)
    state.view(torch.int64)[600] ^= 2**20
    assert not torch.equal(draws(), first)
    assert (SecureRandom().generator_state() != state).sum() > 2000


SHORTAGES = [
    torch.OutOfMemoryError("CUDA out of memory"),
    MemoryError(),
    RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"),
]


def kept(values, fails, error=SHORTAGES[0], slots=4):
    """The values that come back if `fails(batch, number of the call)` says when to raise."""
    calls = []

    def compute(batch, wanted, generator):
        calls.append(len(batch))
        if fails(batch.x, len(calls)):
            raise error
        return batch.x[wanted].tolist()

    rows = Rows(torch.tensor(values).float(), torch.zeros(len(values)))
    batches = FixedBatches(slots).run(compute, rows, torch.arange(len(values)))
    return sorted(value for _, found in batches for value in found)


@pytest.mark.parametrize("error", SHORTAGES, ids=repr)
@pytest.mark.parametrize("values", [[], [1], [1, 2, 3, 4, 5]], ids=str)
def test_a_machine_without_memory_stops_whatever_the_rows_are(error, values):
    with pytest.raises(InputError, match=r"no memory .* privacy\.physical_batch_size below 4"):
        kept(values, lambda x, call: True, error)


def test_memory_that_is_lost_half_way_stops_the_site_too():
    with pytest.raises(InputError, match="no memory"):
        kept(range(1, 30), lambda x, call: call > 3)


@pytest.mark.parametrize("slots", [1, 4])
def test_a_moments_shortage_loses_no_row(slots):
    assert kept([1, 2, 3], lambda x, call: call == 2, slots=slots) == [1, 2, 3]


@pytest.mark.parametrize("slots", [1, 4])
def test_a_row_that_alone_exhausts_the_memory_cannot_stop_the_site(slots):
    assert kept([1, 99, 2, 3], lambda x, call: 99 in x, slots=slots) == [1, 2, 3]


def test_a_device_that_fails_on_every_row_is_not_taken_for_bad_rows():
    with pytest.raises(RuntimeError, match="launch failure"):
        kept([1, 2], lambda x, call: True, RuntimeError("CUDA error: launch failure"))
