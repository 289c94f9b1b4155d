"""The report's figures."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure

from tfmel.metrics.curves import PARTIAL_AUC_SENSITIVITY
from tfmel.reporting.cohort import Rows
from tfmel.reporting.findings import Findings

STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tfmel",  # the same results give the same page
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
    "text.parse_math": False,  # class and fold names are the user's text
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
}
METADATA = {"svg": dict.fromkeys(("Date", "Creator", "Type", "Format")), "pdf": {"CreationDate": None}}
REFERENCE_LINE: Any = {"color": "#999", "linewidth": 0.8, "linestyle": ":"}
MAX_LEGEND_ENTRIES, MAX_ANNOTATED_CLASSES, MAX_LABEL_LENGTH = 10, 15, 24
HISTORY_COLUMNS = {"loss": "Training loss", "val_auc": "Validation AUC", "lr": "Learning rate"}


@dataclass(frozen=True)
class Plot:
    """A figure with its caption."""

    caption: str
    figure: Figure

    @cached_property
    def svg(self) -> bytes:
        return self.render("svg")

    def render(self, file_format: str) -> bytes:
        """Return the figure as a file of `file_format`, which is `svg` or `pdf`."""
        with rc_context(STYLE), warnings.catch_warnings():
            if file_format == "svg":  # its viewer supplies the fonts
                warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
            self.figure.savefig(buffer := io.BytesIO(), format=file_format, metadata=METADATA[file_format])
        return buffer.getvalue()


class Plots(dict[str, Plot]):
    """Figures by the stem of their file names."""

    @contextmanager
    def add_plot(self, name: str, caption: str, x_label: str, y_label: str) -> Iterator[Any]:
        """Yield axes labelled `x_label` and `y_label`, of a figure stored under `name` with `caption`."""
        with rc_context(STYLE):
            self[name] = Plot(caption, figure := Figure((3.7, 3.2)))
            yield figure.add_axes((0.19, 0.15, 0.77, 0.79), xlabel=x_label, ylabel=y_label)


def format_label(text: str) -> str:
    """Return `text` shortened to fit a figure, without the control characters that SVG forbids."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= MAX_LABEL_LENGTH else text[: MAX_LABEL_LENGTH - 1] + "…"


def add_legend(axes: Any, lines: Mapping[str, Any], location: str) -> None:
    """Name the `lines` of `axes` by their keys, in a legend at `location`, unless they are too many."""
    if len(lines) <= MAX_LEGEND_ENTRIES:
        # The space keeps Matplotlib from hiding a name that starts with an underscore.
        axes.legend(lines.values(), [" " + format_label(name) for name in lines], loc=location, handletextpad=0.4)


def draw_curves(plots: Plots, findings: Findings) -> None:
    """Add the ROC and precision-recall curves of `findings` to `plots`."""
    is_multiclass = findings.scored.task.is_multiclass
    caption = "ROC of each class against the rest." if is_multiclass else "ROC. The shaded part is the partial AUC."
    with plots.add_plot("roc", caption, "1 - specificity", "Sensitivity") as axes:
        lines = {}
        for name, curve in findings.curves.items():
            x, y = np.append(0, 1 - curve.specificity), np.append(0, curve.sensitivity)
            (lines[name],) = axes.plot(x, y, linewidth=1.3)
        if is_multiclass:
            add_legend(axes, lines, "lower right")
        else:
            floor, x_grid = PARTIAL_AUC_SENSITIVITY, np.linspace(0, 1, 400)
            axes.fill_between(x_grid, floor, np.maximum(np.interp(x_grid, x, y), floor), alpha=0.2, linewidth=0)
            point = [1 - findings.overall["specificity"].value], [findings.overall["sensitivity"].value]
            auc_line = {f"AUC {findings.overall['auc'].value:.3f}": lines[name]}
            add_legend(axes, auc_line | {"Operating point": axes.plot(*point, "ko", markersize=4)[0]}, "lower right")
        axes.plot([0, 1], [0, 1], **REFERENCE_LINE)
    caption = "Precision and recall" + (" of each class." if is_multiclass else ". The dotted line is the prevalence.")
    with plots.add_plot("precision_recall", caption, "Sensitivity (recall)", "PPV (precision)") as axes:
        for name, curve in findings.curves.items():
            x, y = np.append(0, curve.sensitivity), np.append(curve.ppv.iloc[0], curve.ppv)
            (lines[name],) = axes.step(x, y, linewidth=1.3)
        if is_multiclass:
            add_legend(axes, lines, "best")
        else:
            axes.axhline(y[-1], **REFERENCE_LINE)
        axes.set_ylim(0, 1.03)


def draw_probability_curves(plots: Plots, findings: Findings) -> None:
    """Add the calibration and decision curves of `findings` to `plots`, if it has them."""
    if curves := findings.calibration_curves:
        is_multiclass = findings.scored.task.is_multiclass
        caption = f"Calibration{' of the likeliest class' * is_multiclass}, in ten bins of equal size."
        y_label = "Fraction correct" if is_multiclass else "Observed fraction"
        with plots.add_plot("calibration", caption, "Predicted probability", y_label) as axes:
            lines = {
                name.capitalize(): axes.plot(bins.predicted, bins.observed, marker="o", markersize=4)[0]
                for name, bins in curves.items()
            }
            limit = max(bins[["predicted", "observed"]].max(axis=None) for bins in curves.values())
            axes.plot([0, limit], [0, limit], **REFERENCE_LINE)
            add_legend(axes, lines, "best")
    if curves := findings.decision_curves:
        caption = "Decision curve. The dotted line is flagging none."
        with plots.add_plot("decision_curve", caption, "Threshold probability", "Net benefit") as axes:
            lines = {name.capitalize(): axes.plot(curve.risk, curve.net_benefit)[0] for name, curve in curves.items()}
            lines["Flag all"].set(color="#555", linewidth=1)
            axes.axhline(0, **REFERENCE_LINE)
            axes.set_ylim(np.array([-0.2, 1.3]) * findings.scored.targets.mean())
            add_legend(axes, lines, "best")


def draw_confusion_matrix(matrix: np.ndarray, classes: tuple[str, ...]) -> Plot:
    """Plot `matrix`, whose rows are the true `classes`."""
    shares, labels = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1), list(map(format_label, classes))
    margin, side = 0.45 + 0.075 * max(map(len, labels)), float(np.clip(0.42 * len(classes), 2.6, 9))
    with rc_context(STYLE):
        size = margin + side + 0.1
        axes = (figure := Figure((size, size))).add_axes((margin / size, margin / size, side / size, side / size))
        axes.pcolormesh(shares, cmap=colormaps["Blues"], vmin=0, vmax=1)
        centres = np.arange(len(classes)) + 0.5
        axes.set_xticks(centres, labels, rotation=90, fontsize=9)
        axes.set_yticks(centres, labels, fontsize=9)
        axes.set(xlabel="Predicted class", ylabel="True class", ylim=(len(classes), 0))
        for (row, column), count in np.ndenumerate(matrix) if len(classes) <= MAX_ANNOTATED_CLASSES else ():
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column + 0.5, row + 0.5, str(count), ha="center", va="center", color=colour, fontsize=8)
    return Plot("Confusion matrix. The shade is the share of the true class.", figure)


def draw_score_plots(findings: Findings) -> Plots:
    """Plot the figures of `findings`."""
    plots, task = Plots(), findings.scored.task
    if task.is_multiclass:
        plots["confusion_matrix"] = draw_confusion_matrix(findings.confusion_matrix, task.classes)
    draw_curves(plots, findings)
    draw_probability_curves(plots, findings)
    return plots


def draw_flow(flow: Rows) -> Plot:
    """Plot `flow` as a diagram, with the exclusions beside its arrow."""
    lines = [
        textwrap.fill(f"{row['images']:,} {row['step']}: {row['reason']}", 50, subsequent_indent="    ")
        for row in flow[1:-1]
    ]
    text = "\n".join(lines) or "None excluded"
    box: Any = {"va": "center", "bbox": {"boxstyle": "round,pad=0.5", "facecolor": "white", "linewidth": 0.8}}
    arrow = {"arrowstyle": "-|>", "color": "black", "linewidth": 0.8, "shrinkA": 0, "shrinkB": 0}
    with rc_context(STYLE):
        height = 1.6 + 0.16 * (text.count("\n") + 1)
        axes = (figure := Figure((5.8, height))).add_axes((0, 0, 1, 1), xlim=(0, 5.8), ylim=(0, height))
        axes.set_axis_off()
        axes.annotate("", (1.1, 0.44), (1.1, height - 0.44), arrowprops=arrow)
        axes.annotate("", (1.83, height / 2), (1.1, height / 2), arrowprops=arrow)
        for row, y in ((flow[0], height - 0.3), (flow[-1], 0.3)):
            axes.text(1.1, y, f"{row['images']:,} images {row['step']}", ha="center", **box)
        axes.text(1.9, height / 2, text, fontsize=9, **box)
    return Plot("The flow of images.", figure)


def draw_learning_plots(histories: Mapping[str, pd.DataFrame], plateau: bool) -> Plots:
    """Plot the `histories` of the folds, by their names. With `plateau`, mark the learning rate reductions."""
    plots = Plots()
    for column, label in HISTORY_COLUMNS.items():
        if not any(history[column].notna().any() for history in histories.values()):
            continue
        with plots.add_plot(f"history_{column}", f"{label} by epoch.", "Epoch", label) as axes:
            lines = {}
            for name, history in histories.items():
                (lines[name],) = axes.plot(history.epoch, history[column], marker=".")
                drops = history[(history.lr.diff() < 0) & (history.phase.shift() == "unfrozen") & plateau]
                axes.plot(drops.epoch, drops[column], "v", color=lines[name].get_color(), markersize=8)
            history = next(iter(histories.values()))
            if history.phase.nunique() == 2:
                axes.axvline(
                    history.epoch[history.phase == "frozen"].max() + 0.5, color="#555", linestyle="--", linewidth=1
                )
            axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
            axes.ticklabel_format(axis="y", scilimits=(-2, 3), useOffset=False)
            axes.margins(y=0.1)
            if column == "loss":
                add_legend(axes, lines, "upper right")
    return plots
