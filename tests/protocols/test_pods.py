import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from secure_fed.protocols.pods import form_groups, form_pods


def isolates_a_site(rows):
    rank = np.linalg.matrix_rank(rows)
    return any(np.linalg.matrix_rank([*rows, unit]) == rank for unit in np.eye(len(rows[0])))


@given(st.integers(3, 14), st.randoms())
def test_no_combination_of_a_runs_group_sums_isolates_a_site(count, random):
    sites, rows = [f"site{n:02}" for n in range(count)], []
    for round_ in range(1, 41):
        chance = 1 if round_ == 1 else 0.9
        present = {site for site in sites if random.random() <= chance}
        survivors = {site for site in sites if random.random() <= chance}
        groups = form_groups(sites, present, 0, round_)
        if groups and groups.admits(survivors):
            rows += [[g.get(s, 0) * (s in survivors) for s in sites] for g in groups.shares]
    assert not isolates_a_site(rows)


def test_free_groups_do_isolate_sites():
    rng = np.random.default_rng(0)
    assert isolates_a_site([rng.permutation([1, 1, 1, 0, 0, 0]) for _ in range(12)])


@given(st.integers(3, 256))
def test_pods_are_pairs_and_at_most_one_triple(count):
    sites = [f"{n:03}" for n in range(count)]
    pods = form_pods(sites)
    assert [site for pod in pods for site in pod] == sites
    assert [len(pod) for pod in pods] == [2] * (count // 2 - 1) + [2 + count % 2]


def test_with_three_sites_the_middle_one_is_halved_and_all_are_needed():
    groups = form_groups("abc", set("abc"), 0, 1)
    assert [groups.share(site) for site in "abc"] == [(1, 0), (0.5, 0.5), (0, 1)]
    assert not groups.admits(set("ab"))
    assert form_groups("abc", set("ab"), 0, 1) is None


def test_a_site_whose_pod_is_incomplete_adds_zeros():
    assert form_groups("abcdef", set("abcde"), 0, 1).share("e") == (0, 0)
    assert form_groups("abcd", set("abc"), 0, 1) is None


def test_pods_are_shuffled_from_round_to_round():
    sites = "abcdefgh"
    assert len({frozenset(form_groups(sites, set(sites), 0, r).shares[0]) for r in range(20)}) > 2
