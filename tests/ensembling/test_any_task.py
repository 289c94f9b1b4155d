"""The tabular model and blends for every task, with a user's columns, stacking and a locked test set."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import read_scores
from scipy.optimize import minimize
from scipy.special import expit, softmax
from sklearn.metrics import balanced_accuracy_score, log_loss, roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neighbors import KNeighborsRegressor

import tfmel
from tfmel.config.tabular import TabularConfig
from tfmel.config.task import MELANOMA_TASK
from tfmel.datasets.metadata_encoder import MetadataEncoder
from tfmel.ensembling.blending import fit_blend
from tfmel.ensembling.trees import fit_trees, predict_trees
from tfmel.metrics.selection import compute_metric

CLASSES = ["10", "a b", "c"]
SCORE_COLUMNS = [f"pred_{name}" for name in CLASSES]


@pytest.fixture(autouse=True)
def disable_reports(monkeypatch):
    for command in ("tabular", "blend"):
        monkeypatch.setattr(f"tfmel.commands.{command}.report_results", lambda run, message: None)


def generate_table(count=900, seed=0):
    rng = np.random.default_rng(seed)
    targets = rng.choice(3, count, p=[0.1, 0.7, 0.2])
    columns = {"image_name": [f"i{n}" for n in range(count)], "fold": np.arange(count) % 3, "split": "train"}
    columns |= {"kind": np.array(CLASSES)[targets], "offset": rng.normal(1.5 * targets - 3), "notes": "CANARY"}
    return pd.DataFrame(columns), targets


def generate_oof(table, targets, signal, seed):
    """Calibrated multiclass scores at an equal prior."""
    scores = softmax(
        signal * (signal * np.eye(3)[targets] + np.random.default_rng(seed).normal(size=(len(table), 3))), 1
    )
    return table[["image_name", "fold"]].assign(target=table.kind, **dict(zip(SCORE_COLUMNS, scores.T, strict=True)))


def fit_tabular(table, output_directory, **options):
    options = {"task": "multiclass", "target_column": "kind", "metadata_columns": ["offset"], "trees": 30} | options
    return tfmel.tabular(table, output_directory, features="none", **options)


def test_tabular_learns_several_classes_from_own_columns(tmp_path):
    table, targets = generate_table()
    test = table[["image_name", "offset"]].head(5)
    summary = fit_tabular(table, tmp_path, test=test)
    oof, submission = (pd.read_csv(tmp_path / name, dtype={"pred": str}) for name in ("oof.csv", "submission.csv"))
    assert list(oof) == ["image_name", "target", "pred", "fold", *SCORE_COLUMNS] and oof.target.equals(table.kind)
    assert summary["auc"] == pytest.approx(roc_auc_score(targets, oof[SCORE_COLUMNS], multi_class="ovr"))
    # The best possible is 0.70. At the data's own prior, the rare classes would be chosen too seldom.
    assert balanced_accuracy_score(oof.target, oof.pred) > 0.65
    np.testing.assert_allclose(oof.groupby("target")[SCORE_COLUMNS].mean().mean(), 1 / 3, atol=0.04)
    fold_scores = [predict_trees(path.read_bytes(), test) for path in tmp_path.glob("fold*/trees.json")]
    np.testing.assert_allclose(submission[SCORE_COLUMNS], np.mean(fold_scores, 0))
    assert not any(b"CANARY" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    with pytest.raises(tfmel.UserError, match="test table has no column 'offset'"):
        fit_tabular(table, tmp_path / "other", test=test[["image_name"]])
    with pytest.raises(tfmel.UserError, match="'kind' gives the label away"):
        fit_tabular(table, tmp_path / "other", metadata_columns=["kind"])


def test_tabular_does_not_depend_on_locked_rows(tmp_path):
    table, _ = generate_table()
    table.loc[:199, "split"] = "locked"
    changed = table.copy()
    changed.loc[:199, ["kind", "offset"]] = ["c", 99.0]
    for name, rows in (("first", table), ("second", changed)):
        summary = fit_tabular(rows, tmp_path / name, task="binary", positive="c")
        assert summary["data"]["images"] == 700 and summary["data"]["task"]["classes"] == ["not c", "c"]
    for name in ("oof.csv", "fold0/trees.json", "trained.csv"):
        assert (tmp_path / "first" / name).read_bytes() == (tmp_path / "second" / name).read_bytes()
    assert "melanoma" not in json.dumps(summary) and not (tmp_path / "first/submission.csv").exists()


def test_tabular_holds_out_each_clinic_even_with_one_class(tmp_path):
    table, _ = generate_table()
    table["clinic"] = np.where(
        (table.kind == "a b") & (table.index < 100), "West", np.array(["North", "South"])[table.index % 2]
    )
    summary = fit_tabular(table, tmp_path, fold_column="clinic")
    assert summary["data"]["fold_names"] == {"0": "North", "1": "South", "2": "West"}
    assert summary["folds"]["2"]["auc"] is None and summary["mean_fold_auc"] > 0.7


def test_tabular_stack_improves_on_its_member_and_on_the_columns(tmp_path):
    table, targets = generate_table()
    member = generate_oof(table, targets, 1.0, 1).sample(frac=1, random_state=0)
    summary = fit_tabular(table, tmp_path / "stack", stack=member.assign(fold=member.fold + 5))
    assert summary["auc"] > max(summary["members"][0]["auc"], fit_tabular(table, tmp_path / "alone")["auc"]) + 0.03
    assert not summary["predicts"]


def test_tabular_stack_recalibrates_a_member_and_keeps_its_order(tmp_path):
    table, targets = generate_table()
    scores = expit(2 * (2 * (targets == 2) + np.random.default_rng(0).normal(size=len(table)) - 1) + np.log(0.25))
    member = table[["image_name", "fold"]].assign(target=(targets == 2).astype(int), pred=scores**2)
    summary = fit_tabular(table, tmp_path, stack=member, task="binary", positive="c", gamma=500)
    assert read_scores(tmp_path / "oof.csv").mean() == pytest.approx(member.target.mean(), abs=0.01)
    assert summary["folds"]["0"]["auc"] == pytest.approx(roc_auc_score(member.target[::3], scores[::3]), abs=1e-4)


def test_stacked_trees_do_not_recover_random_labels_from_a_member_that_memorises():
    """Trees that may split on the member's scores reach 0.53 here."""
    aucs, folds, config = [], np.arange(1000) % 5, TabularConfig(depth=4, trees=60)
    for rng in map(np.random.default_rng, range(6)):
        table = pd.DataFrame({"age_approx": 90 * rng.random(1000), "target": rng.integers(2, size=1000)})
        member = cross_val_predict(
            KNeighborsRegressor(3), table[["age_approx"]], table.target, cv=PredefinedSplit(folds)
        )
        member, scores = 0.1 + 0.8 * member, np.empty(1000)
        for mask in np.eye(5, dtype=bool)[:, folds]:
            model = fit_trees(table[~mask], [member[~mask]], MetadataEncoder(("age",)), MELANOMA_TASK, config)
            scores[mask] = predict_trees(model, table[mask], [member[mask]])
        aucs.append(roc_auc_score(table.target, scores))
    assert np.mean(aucs) < 0.512


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda oof: oof[10:].assign(fold=np.arange(890) // 300), "other folds"),
        (lambda oof: oof[10:].drop(columns="fold"), "other folds"),
        (lambda oof: oof[13:], "no out-of-fold score for 3 images"),
        (lambda oof: oof, "10 images of the locked test set"),
        (lambda oof: oof[10:].assign(target="c"), "other labels"),
        (lambda oof: oof[10:].assign(pred_d=0.0), "has the task"),
    ],
)
def test_tabular_refuses_to_stack_scores_that_would_leak(change, message, tmp_path):
    table, targets = generate_table()
    table.loc[:9, "split"] = "locked"
    with pytest.raises(tfmel.UserError, match=message):
        fit_tabular(table, tmp_path / "run", stack=change(generate_oof(table, targets, 1.0, 1)))
    assert not (tmp_path / "run").exists()


def test_blend_combines_multiclass_scores_by_class_name(tmp_path):
    table, targets = generate_table()
    members = [generate_oof(table, targets, signal, seed) for seed, signal in enumerate((0.5, 1.5), 1)]
    inputs = [members[0], members[1].iloc[::-1, ::-1].rename(columns={"pred_c": "Pred C"})]
    submissions = [member.drop(columns=["target", "fold"]) for member in inputs]
    summary = tfmel.blend(inputs, tmp_path / "logits", submission=submissions, metric="balanced_accuracy")
    expected = softmax(np.mean([np.log(member[SCORE_COLUMNS]) for member in members], axis=0), axis=1)
    for name in ("oof.csv", "submission.csv"):
        np.testing.assert_allclose(pd.read_csv(tmp_path / "logits" / name)[SCORE_COLUMNS], expected)
    assert summary["metric_value"] == pytest.approx(balanced_accuracy_score(targets, expected.argmax(axis=1)))
    assert tfmel.blend(inputs, tmp_path / "grid", method="grid")["members"][1]["weight"] >= 0.5
    with pytest.raises(tfmel.UserError, match="Use --method logits"):
        tfmel.blend(inputs, tmp_path / "ranks", method="ranks")
    with pytest.raises(tfmel.UserError, match="one task"):
        tfmel.blend([members[0], table[["image_name"]].assign(target=targets % 2, pred=0.5)], tmp_path / "mixed")


def test_fit_blend_matches_a_direct_multiclass_fit():
    table, targets = generate_table(3000)
    scores = np.stack([generate_oof(table, targets, 1, seed)[SCORE_COLUMNS] ** seed for seed in (1, 3)], axis=1)
    row_weights = 1 / np.bincount(targets)[targets]

    def compute_loss(weights):
        return log_loss(targets, softmax(np.einsum("nmc,m->nc", np.log(scores), weights), 1), sample_weight=row_weights)

    expected = minimize(compute_loss, [0.5, 0.5], method="Nelder-Mead").x
    np.testing.assert_allclose(fit_blend("fitted", targets, scores).weights, expected / expected.sum(), atol=0.01)


@pytest.mark.parametrize("method", ["grid", "fitted"])
def test_fit_blend_optimises_the_metric(method):
    """The first member is sure of most positives and misses the rest, which costs the high-sensitivity range."""
    rng, targets = np.random.default_rng(0), (np.arange(3000) % 5 == 0).astype(int)
    signals = np.stack([np.where(rng.random(3000) < 0.75, 4.0, -2.0), np.full(3000, 1.5)], axis=1)
    scores = expit(0.3 * (targets[:, None] * signals + rng.normal(size=(3000, 2))))
    values = {
        fitted: [
            compute_metric(name, targets, fit_blend(method, targets, scores, fitted)(scores))
            for name in ("pauc", "brier")
        ]
        for fitted in ("pauc", "brier")
    }
    assert values["pauc"][0] > values["brier"][0] and values["brier"][1] > values["pauc"][1]


def test_blend_and_stack_refuse_an_evaluation(tmp_path):
    table, _ = generate_table(300)
    fit_tabular(table, tmp_path / "run", trees=2)
    path = tmp_path / "run/summary.json"
    path.write_text(path.read_text().replace('"kind": "tabular"', '"kind": "evaluation"'))
    with pytest.raises(tfmel.UserError, match="scores of a test set"):
        tfmel.blend([path.parent, path.parent], tmp_path / "blend")
    with pytest.raises(tfmel.UserError, match="scores of a test set"):
        fit_tabular(table, tmp_path / "stack", stack=path.with_name("oof.csv"))
