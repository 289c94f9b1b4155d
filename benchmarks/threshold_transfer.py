"""threshold_transfer.py RUN SCORES_CSV: a run's thresholds and calibration on held-out images.

SCORES_CSV has their labels and the run's scores of them, as the `oof.csv` of `tfmel evaluate` does.
"""

import sys
from pathlib import Path

import numpy as np

from tfmel.artifacts.results import open_results
from tfmel.ensembling.run_rules import fit_run_rules
from tfmel.metrics.decisions import DecisionRules
from tfmel.metrics.selection import compute_brier_score
from tfmel.reporting.score_tables import TableOptions, read_table_set

results, held_out = open_results(Path(sys.argv[1])), read_table_set(Path(sys.argv[2]), TableOptions())
oof, targets, scores = results.get_main_oof(), held_out.targets, held_out.scores
print(f"{len(targets):,} images, {targets.sum()} positive; Brier score {compute_brier_score(targets, scores):.4f}")
for name, rules in {
    "single folds' scores": DecisionRules.fit(oof.target.to_numpy(), oof.pred.to_numpy()),
    "the mean of the folds": fit_run_rules(results),
}.items():
    sensitivities = [f"{np.mean(scores[targets == 1] >= rules.find_threshold(aim)):.1%}" for aim in (0.8, 0.9, 0.95)]
    brier = compute_brier_score(targets, rules.calibrate(scores))
    print(f"Fitted for {name}: sensitivity {', '.join(sensitivities)} for 80%, 90%, 95%; Brier score {brier:.4f}")
