import numpy as np
import pytest

from tfmel.pipeline.sampling import allocate_balanced_examples, allocate_binary_examples, sample_epoch

TARGETS = (np.arange(1000) < 20).astype(int)


@pytest.mark.parametrize("share", [0.5, 0.1, 0.9])
def test_oversampling_shows_the_share_asked_for(share):
    rows = sample_epoch(TARGETS, allocate_binary_examples(share, 960), 960, (0,), 0)
    assert len(rows) == 960 and TARGETS[rows].sum() == round(share * 960)
    assert np.ptp(np.bincount(rows)[:20]) <= 1
    assert abs(TARGETS[rows[:480]].mean() - share) < 0.07  # mixed, not one class after the other


def test_the_negative_stream_runs_on_from_epoch_to_epoch():
    rows = np.concatenate([sample_epoch(TARGETS, np.array([490, 490]), 980, (0,), epoch) for epoch in range(2)])
    assert sorted(rows[rows >= 20]) == list(range(20, 1000))


def test_without_oversampling_an_epoch_shows_each_image_once():
    first, second = (sample_epoch(TARGETS, None, 1000, (0,), epoch) for epoch in range(2))
    assert sorted(first) == sorted(second) == list(range(1000)) and list(first) != list(second)


@pytest.mark.parametrize(
    ("max_oversampling", "expected"),
    [(None, [1000, 1000, 0, 1000]), (5, [1425, 1425, 0, 150]), (1, [2370, 600, 0, 30])],
)
def test_allocate_balanced_examples_is_equal_up_to_the_oversampling_limit(max_oversampling, expected):
    counts = allocate_balanced_examples(np.array([0.79, 0.2, 0, 0.01]), max_oversampling, 3000)
    assert counts.sum() == 3000 and counts[2] == 0
    np.testing.assert_allclose(counts, expected, atol=2)
    targets = np.repeat([0, 1, 3], [79, 20, 1])
    assert list(np.bincount(targets[sample_epoch(targets, counts, 3000, (0,), 1)])) == list(counts)
