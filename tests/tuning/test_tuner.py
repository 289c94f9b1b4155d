"""`tune` with the `metric` setting and the optimiser's settings."""

import pandas as pd
import pytest
from sklearn.metrics import brier_score_loss, roc_auc_score

import tfmel
from tfmel.config.loading import load_config

pytest.importorskip("optuna")


def test_tune_minimizes_a_loss_metric(records, tmp_path, reuse_models):
    settings = {"metric": "brier", "epochs": 1, "batch_size": 16, "augment": "none", "tta": 1}
    result = tfmel.tune(records, tmp_path, config="demo", set=settings, search={"lr": "1e-4:3e-2:log"}, trials=2)
    trials = pd.read_csv(tmp_path / "trials.csv")
    for trial in trials.itertuples():
        oof = pd.read_csv(tmp_path / f"trial{trial.trial:03d}/oof.csv")
        expected = brier_score_loss(oof.target, oof.pred), roc_auc_score(oof.target, oof.pred)
        assert (trial.brier, trial.auc) == pytest.approx(expected, abs=1e-5)
    assert result["search_score"] == pytest.approx(trials.brier.min()) and trials.brier.nunique() == 2
    assert result["settings"]["lr"] == pytest.approx(trials.lr[trials.brier.idxmin()])


def test_parse_search_space_covers_the_optimizer_settings():
    from tfmel.tuning.search_space import parse_search_space

    config = load_config("fast", {"model": "convnext-tiny"})
    assert {"weight_decay", "layer_decay", "drop_path"} < parse_search_space({}, config).keys()
    search = {"clip_norm": "0.5:2", "ema_decay": "0.9:0.999", "optimizer": "adamw,sgd", "pooling": ["average", "gem"]}
    space = parse_search_space(search, config)
    assert space["clip_norm"].low == 0.5 and space["optimizer"].choices == ("adamw", "sgd")
    with pytest.raises(tfmel.UserError, match="share their metric"):
        parse_search_space({"metric": "auc,pauc"}, config)
