from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from secure_fed.protocols.pods import allows_groups, form_groups, form_pods, smallest_pod


def isolates_one_or_two_sites(rows):
    """Whether some combination of these sums is not zero, and leaves out all sites but two."""
    rows = np.array(rows)
    rank, pairs = np.linalg.matrix_rank(rows), combinations(range(rows.shape[1]), 2)
    return any(np.linalg.matrix_rank(np.delete(rows, pair, axis=1)) < rank for pair in pairs)


@given(st.integers(6, 14), st.randoms(use_true_random=True))
def test_no_combination_of_a_runs_group_sums_rests_on_fewer_than_three_sites(count, random):
    sites, rows = [f"site{n:02}" for n in range(count)], []
    for round_ in range(1, 41):
        chance = 1 if round_ == 1 else 0.9
        present = {site for site in sites if random.random() <= chance}
        survivors = {site for site in sites if random.random() <= chance}
        groups = form_groups(sites, present, 0, round_)
        if groups.admits(survivors):
            rows += [[s in group & survivors for s in sites] for group in groups.members]
    assert not rows or not isolates_one_or_two_sites(rows)


def test_free_groups_and_plain_sums_beside_pods_do_isolate_sites():
    rng = np.random.default_rng(0)
    assert isolates_one_or_two_sites([rng.permutation([1, 1, 1, 0, 0, 0]) for _ in range(12)])
    assert isolates_one_or_two_sites([[1, 1, 1, 0, 0, 0], [1, 1, 1, 1, 1, 0]])


@given(st.integers(3, 256))
def test_there_are_as_many_pods_of_three_or_more_as_fit(count):
    sites = [f"{n:03}" for n in range(count)]
    pods = form_pods(sites)
    assert [site for pod in pods for site in pod] == sites
    assert len(pods) == count // 3
    assert smallest_pod(sites) == min(map(len, pods)) >= 3


@pytest.mark.parametrize("count", range(3, 13))
def test_groups_are_allowed_exactly_if_no_dropouts_can_empty_one(count):
    sites = [f"{n:02}" for n in range(count)]
    for threshold in range(max(3, count - 3), count + 1):
        fewest = map(set, combinations(sites, threshold))
        hold = all(form_groups(sites, present, 0, 1).admits(set(sites)) for present in fewest)
        assert allows_groups(count, threshold) == hold
    assert allows_groups(count, count) == (count >= 6)


def test_a_site_whose_pod_is_incomplete_adds_zeros():
    groups = form_groups("abcdefghi", set("abcdefgh"), 0, 1)
    assert [sum(groups.share(site)) for site in "afgh"] == [1, 1, 0, 0]


def test_pods_are_shuffled_from_round_to_round():
    sites = "abcdefghijkl"
    assert len({form_groups(sites, set(sites), 0, r).members[0] for r in range(20)}) > 2
