"""The script of an export, with copies of the modules of tfmel that it imports, so that both run the same code."""

import ast
import re
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
SCRIPT_SOURCE = Path(__file__).with_name("standalone_script.py")
SCRIPT_FILE = "predict.py"
BUNDLE_PACKAGE = "tfmel_scoring"  # another name, so that it can be imported beside any version of tfmel
MODULE_PREFIX_PATTERN = re.compile(r"""(?:(?<=from )|(?<=["']))tfmel(?=\.\w+(\.\w+)*( import |:))""")


def list_imported_files(path: Path) -> list[Path]:
    """Return the files of tfmel that the module at `path` imports at its top level."""
    files = []
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("tfmel."):
            target = PACKAGE_DIRECTORY.joinpath(*(node.module or "").split(".")[1:])
            targets = [target / alias.name for alias in node.names] if target.is_dir() else [target]
            files += [module.with_suffix(".py") for module in targets]
    return files


def list_bundled_files() -> list[Path]:
    """Return the modules that the script needs, directly or not."""
    files = list_imported_files(SCRIPT_SOURCE)
    for path in files:  # the list grows during the loop
        files += [file for file in dict.fromkeys(list_imported_files(path)) if file not in files]
    return sorted(set(files))


def write_source_bundle(directory: Path) -> None:
    """Write the script and its package to `directory`."""
    package = directory / BUNDLE_PACKAGE
    destinations = {path: package / path.relative_to(PACKAGE_DIRECTORY) for path in list_bundled_files()}
    for source, destination in (destinations | {SCRIPT_SOURCE: directory / SCRIPT_FILE}).items():
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.write_text(MODULE_PREFIX_PATTERN.sub(BUNDLE_PACKAGE, source.read_text("utf-8")), "utf-8")
    for subpackage in {package, *(path.parent for path in destinations.values())}:
        (subpackage / "__init__.py").touch()
