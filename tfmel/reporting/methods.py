"""The methods paragraph of a paper, filled in from a run."""

from collections.abc import Mapping
from typing import Any

from tfmel.artifacts.results import RunResults
from tfmel.artifacts.run import CONFIG_FILE, RunDirectory
from tfmel.config.yaml_reader import read_config_values
from tfmel.metrics.calibration import FALLBACK_FOLD_COUNT
from tfmel.metrics.intervals import BOOTSTRAP_SAMPLES, MAX_CLUSTERS
from tfmel.metrics.units import has_unit_ids
from tfmel.reporting.findings import Findings
from tfmel.reporting.scored_set import ScoredSet
from tfmel.utils.errors import format_count
from tfmel.utils.version import __version__

OPTIMIZER_NAMES = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD"}
UNIT_SENTENCES = {
    ("lesion", False): "A lesion's score was the mean of its images' scores.",
    ("lesion", True): "A lesion's probabilities were the mean of its images'.",
    ("patient", False): "A patient was positive if any lesion was, and had the highest of their lesions' mean scores.",
    ("patient", True): "A patient's probabilities were the mean of their lesions'.",
}


def describe_network(results: RunResults) -> str:
    """Return the sentences that describe the training of the networks of `results`."""
    manifest = RunDirectory(results.path).read_compatible_manifests()[0]
    config, data = manifest.config, manifest.data
    # A path would name the user's directories.
    checkpoint = config.weights if config.weights.startswith("timm/") else "a pretrained checkpoint"
    weights = "without a checkpoint" if config.weights == "none" else f"from {checkpoint}"
    size, epoch_size = config.size or data["size"], config.count_epoch_images(manifest.images["training"])
    metadata = [*(("sex", "age", "anatomical site") if config.metadata else ()), *config.metadata_columns]
    sentences = [
        f"The network {config.model}, initialised {weights}, was trained on images of {size} px"
        + (f" and on {', '.join(metadata)}" if metadata else "")
        + (f", with {format_count(len(data['external']), 'external data set')} added" if data["external"] else ""),
        f"Training used {OPTIMIZER_NAMES[config.optimizer]} for up to {format_count(config.epochs, 'epoch')}"
        + (f" of about {epoch_size:,} images" if epoch_size != manifest.images["training"] else "")
        + f" (batch size {config.batch_size}, learning rate {config.lr:.2g}, {config.schedule} schedule, "
        f"augmentation policy {config.augment}, seed {config.seed})",
    ]
    if config.schedule == "plateau" and not config.average_from:
        sentences.append("The epoch was chosen on the validation images")
    if config.views > 1:
        sentences.append(f"An image's score was the mean over {config.views} {config.tta_views} test-time views")
    return ". ".join(sentences) + "."


def describe_model(results: RunResults) -> str:
    """Return the sentences that describe the model of the run `results`, and its cross-validation."""
    summary: Mapping[str, Any] = results.summary
    data, member_count = summary["data"], len(summary.get("members", ()))
    if results.kind == "images":
        model = describe_network(results)
    elif results.kind == "blend":
        model = f"The scores of {member_count} models were blended by the method {summary['method']}."
    else:
        config = read_config_values(results.path / CONFIG_FILE)
        features = [*config.get("features", ()), *config.get("metadata_columns", ())]
        features += [f"the out-of-fold scores of {format_count(member_count, 'other model')}"] * bool(member_count)
        model = f"Gradient-boosted trees (XGBoost) were trained on {', '.join(features)}."
    if results.oof is None:
        return f"{model} The model was trained on all labelled images, with no validation."
    held_count, names = len(summary["folds_held"]), list((data.get("fold_names") or {}).values())
    fold_count = len(names or data.get("folds", ())) or held_count
    design = f"leaving out each of {', '.join(names)} in turn" if names else f"with {format_count(fold_count, 'fold')}"
    sentences = [model, f"The model was cross-validated {design}"]
    sentences[1] += f", of which {held_count} had been trained." if held_count < fold_count else "."
    if "fingerprint" in data:
        sentences.append("Images known to share a patient or a lesion, and duplicates, were kept in one fold.")
    if selection := data.get("test_selection"):
        sentences.append(f"A test set ({selection}) was locked beforehand, and had no part in training or selection.")
    return " ".join(sentences)


def describe_clusters(scored: ScoredSet) -> str:
    """Return what the bootstrap of `scored` resamples, as a plural noun."""
    if has_unit_ids(scored.rows, "patient"):
        return "patients"
    if has_unit_ids(scored.rows, "lesion"):
        return "lesions"
    # A run stored without ids has only its groups.
    is_grouped = scored.results and (scored.rows.group.value_counts() > 1).mean() > 0.5
    return "groups of linked images" if is_grouped else "images"


def describe_statistics(findings: Findings) -> list[str]:
    """Return the sentences that describe how `findings` were computed."""
    scored, sentences = findings.scored, []
    origin = "fitted, for each fold, on the other folds"
    if scored.fixed_rules:
        origin = "fixed beforehand from the cross-validation"
    elif findings.rows.fold.nunique() == 1:
        origin = f"fitted, for each of {FALLBACK_FOLD_COUNT} parts of the data, on the other parts"
    if scored.task.is_multiclass:
        prior = " at an equal class prior" if scored.results else ""
        sentences.append(
            f"The predicted class was the likeliest{prior}. Balanced accuracy is the mean of the classes' "
            "sensitivities, and macro AUC the mean of their AUCs against the rest."
        )
        sentences += [f"The calibration was {origin}."] * findings.has_probabilities
    else:
        aim = findings.primary_point.target_sensitivity
        point = f"a threshold for {aim:.0%} sensitivity" if aim else f"the given threshold of {findings.threshold:g}"
        fitted = "Thresholds and Platt calibration were" if findings.has_probabilities else "Thresholds were"
        sentences.append(
            "The partial AUC is the area under the ROC curve above 80% sensitivity, as in ISIC 2024. Sensitivity, "
            f"specificity and predictive values are at {point}. {fitted} {origin}."
        )
    group_count = findings.rows.group.max() + 1
    clusters = f", in {MAX_CLUSTERS:,} random clusters" if group_count > MAX_CLUSTERS else ""
    sentences.append(
        f"The 95% confidence intervals come from {BOOTSTRAP_SAMPLES:,} bootstrap resamples of "
        f"{describe_clusters(scored)}{clusters}: Wilson intervals at the effective sample size for proportions, and "
        f"t intervals on the logit scale otherwise. The analysis used tfmel {__version__}."
    )
    return sentences


def describe_methods(findings: Findings) -> str:
    """Return the methods paragraph of `findings`."""
    scored, task = findings.scored, findings.scored.task
    if task.is_multiclass:
        sentences = [f"The task was to tell apart {len(task.classes)} classes: {', '.join(task.classes)}."]
    else:
        sentences = [f"The task was to tell the class “{task.positive_class}” from “{task.classes[0]}”."]
    sample = f"{format_count(len(scored.rows), scored.unit)} ({task.describe_counts(scored.targets)})"
    if scored.results is None:
        sentences.append(f"The analysis covered the given scores of {sample}.")
    elif scored.kind == "evaluation":
        summary = scored.results.summary
        subject = "locked test set" if summary["data"].get("is_locked") else "test set"
        sentences += filter(None, [summary.get("model_description")])
        sentences.append(
            f"The mean of the folds' models scored a {subject} of {sample}, "
            "from which any image linked to the development data was excluded."
        )
    else:
        sentences += [describe_model(scored.results), f"The analysis covered the out-of-fold scores of {sample}."]
    sentences += filter(None, [UNIT_SENTENCES.get((scored.unit, task.is_multiclass))])
    return " ".join(sentences + describe_statistics(findings))
