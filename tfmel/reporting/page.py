"""The report: a self-contained HTML page, whose template escapes all text, and the files of a paper beside it."""

import base64
import html
from collections.abc import Iterable, Mapping
from math import isnan
from pathlib import Path, PosixPath
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from tfmel.artifacts.results import RunResults, log_result_files, open_results
from tfmel.artifacts.run import CONFIG_FILE, REPORT_FILE, RunDirectory, is_generated_report
from tfmel.artifacts.top_losses import TOP_LOSSES_FILE, TopLosses, select_top_losses
from tfmel.reporting import files
from tfmel.reporting.cohort import flatten_cohort
from tfmel.reporting.findings import Findings
from tfmel.reporting.methods import describe_clusters, describe_methods
from tfmel.reporting.overlays import encode_jpeg, render_overlay
from tfmel.reporting.scored_set import build_run_set
from tfmel.reporting.tables import build_tables
from tfmel.utils.files import lock_directory, serialize_csv, serialize_json, write_bytes, write_json
from tfmel.utils.logs import logger
from tfmel.utils.outputs import check_outputs
from tfmel.utils.progress import format_duration
from tfmel.utils.version import __version__

if TYPE_CHECKING:
    from tfmel.reporting.plots import Plot

CALIBRATION_FILE = "calibration.json"
PAGE_SUFFIXES = (".html", ".htm")


class ReportPath(PosixPath):
    """A report's path, which a notebook shows as the report."""

    def _repr_html_(self) -> str:
        page = html.escape(self.read_text("utf-8"))
        return (
            f'<iframe srcdoc="{page}" sandbox title="tfmel report" style="width:100%;height:900px;border:0"></iframe>'
        )


def encode_data_uri(content: bytes, subtype: str) -> str:
    """Return `content` as a data URI of the MIME type image/`subtype`."""
    return f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"


def collect_top_losses(results: RunResults) -> list[dict[str, Any]]:
    """Return the highest-loss images of `results`, with overlays from the top losses that it stores by fold."""
    oof, thumbnails = results.get_oof(), dict[int, tuple[np.ndarray, np.ndarray]]()
    for fold, rows in oof.groupby("fold").indices.items():
        directory = RunDirectory(results.path).get_fold(fold).path if results.kind == "images" else results.path
        if (directory / TOP_LOSSES_FILE).exists():
            top_losses = TopLosses.read(directory)
            thumbnails |= dict(
                zip(rows[top_losses.indices], zip(top_losses.images, top_losses.heatmaps, strict=True), strict=True)
            )
    scores = results.task.read_scores(oof)
    return [
        oof.iloc[row][["image_name", "target", "pred"]].to_dict()
        | {"score": scores[row].max()}
        | {"overlay": encode_jpeg(render_overlay(*thumbnails[row])) if row in thumbnails else None}
        for row in select_top_losses(oof.target.to_numpy(), scores)
    ]


def describe_run(results: RunResults) -> dict[str, Any]:
    """Return the template's variables about the run or evaluation `results`."""
    from tfmel.reporting.plots import draw_learning_plots

    summary, fold_names = results.summary, results.summary["data"].get("fold_names") or {}
    folds = {
        fold_names.get(str(fold), f"Fold {fold}"): RunDirectory(results.path).get_fold(fold)
        for fold in summary["folds_held"]
        if results.kind == "images"
    }
    manifests = {name: manifest for name, fold in folds.items() if (manifest := fold.read_manifest())}
    histories = {name: pd.read_csv(fold.path / "history.csv") for name, fold in folds.items()}
    plateau = any(manifest.config.schedule == "plateau" for manifest in manifests.values())
    return {
        "summary": summary,
        "learning_plots": draw_learning_plots(histories, plateau),
        "selected_best_epoch": plateau
        and any(
            not manifest.config.average_from and not (manifest.result or {}).get("half_best_epochs")
            for manifest in manifests.values()
        ),
        "left_out": {name: manifest.left_out for name, manifest in manifests.items()},
        "top_losses": collect_top_losses(results),
        "config": path.read_text("utf-8") if (path := results.path / CONFIG_FILE).exists() else "",
    }


def render_page(
    findings: Findings, comparison: Mapping[str, Any] | None, methods: str
) -> tuple[bytes, dict[str, "Plot"]]:
    """Return the page of `findings`, `comparison` and `methods`, and the figures on it."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    from tfmel.reporting.plots import draw_score_plots

    scored, score_plots = findings.scored, draw_score_plots(findings)
    run = describe_run(scored.results) if scored.results else None
    environment = Environment(loader=PackageLoader("tfmel.reporting", "."), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"duration": format_duration, "data_uri": encode_data_uri}
    environment.tests |= {"nan": isnan}
    page = environment.get_template("page.html").render(
        name=scored.path.resolve().name,
        version=__version__,
        scored=scored,
        findings=findings,
        cohort=flatten_cohort(scored.cohort),
        clusters=describe_clusters(scored),
        comparison=comparison,
        methods=methods,
        score_plots=score_plots,
        run=run,
    )
    return page.encode(), score_plots | (run["learning_plots"] if run else {})


def render_files(
    findings: Findings, comparison: Mapping[str, Any] | None, methods: str, plots: Mapping[str, "Plot"]
) -> dict[str, bytes]:
    """Return the files beside the page by their names. The arguments are those and the figures of `render_page`."""
    from tfmel.reporting.plots import draw_flow

    metrics = {name: estimate.to_stored() for name, estimate in findings.metrics.items()}
    contents = {files.METRICS_FILE: serialize_json(metrics), files.METHODS_FILE: f"{methods}\n".encode()}
    contents |= {
        f"tables/{name}.csv": serialize_csv(table) for name, table in build_tables(findings, comparison).items()
    }
    for name, plot in {**plots, "flow": draw_flow(findings.scored.flow)}.items():
        contents |= {f"figures/{name}.svg": plot.svg, f"figures/{name}.pdf": plot.render("pdf")}
    return contents


def is_generated_calibration(path: Path) -> bool:
    """Return whether the file at `path` is a calibration that `write_findings` wrote."""
    return b'"operating_points"' in path.read_bytes()


def write_findings(
    findings: Findings, output_path: Path, comparison: Mapping[str, Any] | None = None, inputs: Iterable[Path] = ()
) -> ReportPath:
    """Write the report of `findings` and return the path of its page.

    Args:
        findings: What to report.
        output_path: An HTML file for the page alone, or a directory for all files. A run's own gets its rules too.
        comparison: The result of `compare_sets`, if any.
        inputs: The files that must not be replaced.
    """
    is_page_only = output_path.suffix.lower() in PAGE_SUFFIXES and not output_path.is_dir()
    page_path, results = output_path if is_page_only else output_path / REPORT_FILE, findings.scored.results
    if is_page_only:
        check_outputs([page_path], inputs, is_generated_report)
    else:
        files.check_report_outputs(output_path, inputs)
    rules = findings.describe_rules() if results and page_path == results.path / REPORT_FILE else None
    rules_path = page_path.with_name(CALIBRATION_FILE)
    check_outputs([rules_path] if rules else [], is_own=is_generated_calibration)
    page, plots = render_page(findings, comparison, methods := describe_methods(findings))
    if not is_page_only:
        files.write_report_files(output_path, render_files(findings, comparison, methods, plots))
    if rules:
        write_json(rules_path, rules)
    write_bytes(page_path, page)
    return ReportPath(page_path)


def write_report(results: RunResults) -> ReportPath:
    """Write the page of `results` in its directory, and for an evaluation the other files too."""
    if results.kind == "evaluation":
        return write_findings(Findings(build_run_set(results)), results.path)
    if files.is_generated_file(results.path / files.METRICS_FILE):
        files.write_report_files(results.path, {})
        logger.info(f"Removed the tables and figures of the earlier results. `tfmel report {results.path}` makes them")
    return write_findings(Findings(build_run_set(results)), results.path / REPORT_FILE)


def report_results(run: Path, message: str) -> None:
    """Write the report of `run`, then log `message` and the paths of the results."""
    write_report(open_results(run))
    logger.info(message)
    log_result_files(run)


def write_report_if_missing(run: RunDirectory) -> None:
    """Write the report of `run` unless it has one, or has validated on one class only."""
    if not (run.path / REPORT_FILE).exists():  # new results remove the old one
        with lock_directory(run.path):
            if (results := open_results(run.path)).summary["auc"] is not None:
                write_report(results)
