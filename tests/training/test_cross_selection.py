import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from tfmel.artifacts.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from tfmel.config.loading import load_config
from tfmel.training.cross_selection import CrossSelector
from tfmel.training.epoch_policy import EpochPolicy

TARGETS, GROUPS = (np.arange(120) % 5 == 0).astype(int), np.arange(120) // 3
POLICY = EpochPolicy(load_config("demo", {"epochs": 10, "early_stop": 3}))


def simulate_fold(epoch_scores, selector, path=None):
    """Treat each epoch's validation scores as its weights. Return the out-of-fold scores and the best epoch's."""
    checkpoint = Checkpoint({})
    for scores in epoch_scores:
        if POLICY.is_finished(checkpoint.progress):
            break
        checkpoint.weights, previous_best = {"scores": scores}, checkpoint.best
        if POLICY.end_epoch(checkpoint.progress, roc_auc_score(selector.targets, scores)):
            checkpoint.best = checkpoint.weights
        selector.update_checkpoint(checkpoint, checkpoint.weights, previous_best, scores)
        if path:
            write_checkpoint(path, checkpoint)
            checkpoint = read_checkpoint(path)
    oof = np.full(len(selector.targets), np.nan)
    for weights, mask in selector.assign_weights(checkpoint, 0):
        oof[mask] = weights["scores"][mask]
    return oof, checkpoint.best["scores"], checkpoint


def test_from_groups_keeps_groups_whole_and_balances_positives():
    halves = CrossSelector.from_groups(TARGETS, GROUPS).halves
    assert (halves.reshape(-1, 3) == halves[::3, None]).all()
    assert np.bincount(halves, TARGETS).tolist() == [12, 12]


@pytest.mark.parametrize("seed", range(4))
def test_each_half_is_scored_by_the_best_epoch_of_the_other_across_resumes(seed, tmp_path):
    selector, epoch_scores = CrossSelector.from_groups(TARGETS, GROUPS), np.random.default_rng(seed).random((10, 120))
    oof, _, checkpoint = simulate_fold(epoch_scores, selector, tmp_path / "state.safetensors")
    for mask in (selector.halves == 0, selector.halves == 1):
        other_aucs = [
            roc_auc_score(TARGETS[~mask], scores[~mask]) for scores in epoch_scores[: checkpoint.progress.epoch]
        ]
        assert np.array_equal(oof[mask], epoch_scores[np.argmax(other_aucs), mask])


def test_random_scores_give_chance_auc_where_the_best_epoch_is_optimistic():
    selector, rng = CrossSelector.from_groups(TARGETS, GROUPS), np.random.default_rng(0)
    results = [simulate_fold(rng.random((10, 120)), selector)[:2] for _ in range(100)]
    oof_auc, best_auc = np.mean([[roc_auc_score(TARGETS, scores) for scores in pair] for pair in results], axis=0)
    assert abs(oof_auc - 0.5) < 0.02 and best_auc > 0.56


def test_a_half_with_one_class_selects_the_last_epoch():
    selector, epoch_scores = CrossSelector(TARGETS, TARGETS), np.random.default_rng(0).random((3, 120))
    assert np.array_equal(simulate_fold(epoch_scores, selector)[0], epoch_scores[-1])


def test_align_scores_removes_a_difference_in_confidence_between_epochs():
    selector, logits = CrossSelector.from_groups(TARGETS, GROUPS), np.random.default_rng(0).normal(size=120)
    # Each epoch is slightly better on one half, and the second is far more confident.
    first, second = (logits + TARGETS * (1 + 0.3 * (selector.halves == half)) for half in (0, 1))
    oof, best, checkpoint = simulate_fold([expit(first), expit(3 * second - 5)], selector)
    assert checkpoint.progress.half_best_epochs == [0, 1]
    assert np.abs(selector.align_scores(checkpoint, oof) - best).mean() < 0.02 < 0.1 < np.abs(oof - best).mean()
