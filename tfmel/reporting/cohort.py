"""The cohort table, and the flow of images from those read to those analysed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from tfmel.artifacts.results import RunResults
from tfmel.config.task import Task
from tfmel.metrics.units import assign_units
from tfmel.records.flow import summarize_cohort
from tfmel.records.layout import LOCKED

Rows = list[dict[str, Any]]
SPLIT_TITLES = {"train": "Development", LOCKED: "Locked test", "test": "Unlabelled"}
UNSCORED_SPLIT_REASONS = {LOCKED: "held out as the locked test set", "test": "no label"}
LINK_REASONS = {"content": "duplicate of an image", "chain": "indirectly linked to an image"}


def describe_link(link_type: str) -> str:
    """Return the reason for which an evaluation excludes an image with a link of `link_type`."""
    return LINK_REASONS.get(link_type, f"same {link_type} as an image") + " that the run trained or validated on"


def build_flow(excluded_counts: Mapping[str, int], analysed_count: int, external_count: int = 0) -> Rows:
    """Return the steps of a flow diagram. `analysed_count` includes `external_count`, which come from other records."""
    steps = [("read", "", analysed_count - external_count + sum(excluded_counts.values()))]
    steps += [("excluded", reason, count) for reason, count in excluded_counts.items() if count > 0]
    steps += [("added", "validated from external records", external_count)] * bool(external_count)
    steps.append(("analysed", "", analysed_count))
    return [{"step": step, "reason": reason, "images": int(count)} for step, reason, count in steps]


def describe_run_flow(results: RunResults) -> Rows:
    """Return the flow of `results`. It begins at the source if the records stored theirs, and else at the records."""
    data, oof = results.summary["data"], results.get_oof()
    flow, main_count = data.get("flow") or {}, int(oof.main.sum())
    excluded_counts = dict(flow.get("excluded", {}))
    if results.kind == "evaluation":
        excluded_counts |= {describe_link(link_type): count for link_type, count in results.summary["left_out"].items()}
        return build_flow(excluded_counts, len(oof))
    split_counts = {"train": data["images"], "test": data.get("test", 0)}
    if flow:
        split_counts = {entry["split"]: entry["images"] for entry in flow["cohort"] if entry["class"] is None}
    excluded_counts |= {reason: split_counts.get(split, 0) for split, reason in UNSCORED_SPLIT_REASONS.items()}
    reason = "in a fold with no out-of-fold scores" if results.kind == "images" else "not scored by every input"
    excluded_counts[reason] = split_counts["train"] - main_count
    return build_flow(excluded_counts, len(oof), len(oof) - main_count)


def summarize_rows(rows: pd.DataFrame, task: Task, title: str) -> Rows:
    """Return `summarize_cohort` of `rows`, whose ids are numbers, as one split named `title`."""
    ids = {
        f"{unit}_id": np.where(rows[f"{unit}_index"] < 0, "", assign_units(rows, unit).astype(object))
        for unit in ("patient", "lesion")
    }
    return [entry | {"split": title} for entry in summarize_cohort(rows.assign(split="train", **ids), task)]


def describe_run_cohort(results: RunResults) -> Rows:
    """Return the cohort that `results` stores, then that of its scored images, unless they are one of its splits."""
    data, oof = results.summary["data"], results.get_oof()
    stored = [entry | {"split": SPLIT_TITLES[entry["split"]]} for entry in (data.get("flow") or {}).get("cohort", [])]
    if results.kind == "evaluation":
        return stored + summarize_rows(oof, results.task, SPLIT_TITLES[LOCKED] if data.get("is_locked") else "Test")
    is_stored = stored and stored[0]["images"] == len(oof) and oof.main.all()
    return stored if is_stored else stored + summarize_rows(oof, results.task, "Analysed")


def flatten_cohort(cohort: Rows) -> Rows:
    """Return `cohort` with one value in each entry, leaving out the characteristics that no image has."""
    table = pd.json_normalize(cohort, sep="_")
    table["class"] = table["class"].fillna("all")
    for name in ("age", "sex", "site"):
        if (table[f"{name}_missing"] == table.images).all():
            table = table.loc[:, ~table.columns.str.startswith(f"{name}_")]
    table = table.dropna(axis=1, how="all")
    table = table.loc[:, (table != 0).any()].astype(
        {name: "Int64" for name in ("patients", "lesions") if name in table}
    )
    return table.astype(object).where(table.notna(), None).to_dict("records")
