"""The files of a report beside its page. Their names are fixed, so no user's text becomes a path."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from tfmel.artifacts.run import REPORT_FILE, is_generated_report
from tfmel.reporting.tables import TABLE_NAMES
from tfmel.utils.errors import UserError
from tfmel.utils.files import handle_write_errors
from tfmel.utils.outputs import check_outputs, write_output

METRICS_FILE, METHODS_FILE = "metrics.json", "methods.txt"
FIGURE_FORMATS = ("svg", "pdf")
FIGURE_NAMES = (
    *("roc", "precision_recall", "calibration", "decision_curve", "confusion_matrix", "flow"),
    *("history_loss", "history_val_auc", "history_lr"),
)
FILE_NAMES = (
    METRICS_FILE,
    METHODS_FILE,
    *(f"tables/{name}.csv" for name in TABLE_NAMES),
    *(f"figures/{name}.{suffix}" for name in FIGURE_NAMES for suffix in FIGURE_FORMATS),
)


def is_generated_file(path: Path) -> bool:
    """Return whether `path` is a file that tfmel wrote, unchanged since."""
    try:
        check_outputs([path])
    except UserError:
        return False
    return path.is_file()


def check_report_outputs(directory: Path, inputs: Iterable[Path] = ()) -> None:
    """Raise `UserError` if a report in `directory` would replace one of `inputs`, or a file that is not a report's."""
    check_outputs([directory / REPORT_FILE], inputs := list(inputs), is_generated_report)
    check_outputs([directory / name for name in FILE_NAMES], inputs)


def write_report_files(directory: Path, contents: Mapping[str, bytes]) -> None:
    """Write `contents` by name in `directory`, and delete the other files of an earlier report."""
    for name, content in contents.items():
        write_output(directory / name, content)
    for name in FILE_NAMES:
        if name not in contents and is_generated_file(directory / name):
            with handle_write_errors(directory / name):
                (directory / name).unlink()
