"""Labels from the names of directories."""

import filecmp
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from tfmel.datasets.discovery import is_test_path
from tfmel.datasets.ontology import Diagnosis, combine_diagnoses, find_diagnosis, mentions_other_cancer
from tfmel.datasets.parsing import PATIENT_PATH_PATTERN, parse_boolean, split_words
from tfmel.utils.errors import UserError, format_count, format_list
from tfmel.utils.logs import logger

# Words in the names of directories that organise files, and say nothing about their class.
LAYOUT_WORD_PATTERN = re.compile(
    r"train(ing)?|val(id|idation)?|test(ing|set)?|dev|set|data(set)?|im(g|age)s?|photos?|pictures?|files?|input|raw"
    r"|jpe?g|png|dicom|part|batch|fold|dermoscop(y|ic)|clinical|unlabell?ed|unknown"
)
CLASS_NUMBER_PATTERN = re.compile(r"(?:(?:class|label)[\W_]*)?(\d\d?)", re.IGNORECASE)
CODED_CLASS_PATTERN = re.compile(r"(class|label|type|cat(egory)?)?[\W_]*\d\d?", re.IGNORECASE)
MAX_CLASS_COUNT = 12
# A subdirectory with such a name does not inherit its parent's class.
DOUBT_PATTERN = re.compile(
    r"\b(no|non|not|neg|negative|false|controls?|unsure|uncertain|maybe|(suspect|doubt|exclu|reject|mimic)\w*)\b"
)
MIN_FILE_COUNT_FOR_RENAMED_DUPLICATE = 3
MAX_COMPARED_DIRECTORY_COUNT = 20  # uncompressed files all have one size, which would make the search quadratic
UNLABELLED_DIRECTORY_PREFIX = "in directory "  # starts the label text of an image that is outside every class

Directory = tuple[str, ...]


def parse_class_name(name: str) -> Diagnosis | None:
    """Return the diagnosis that a directory's `name` gives, ignoring numbering and words such as `train`."""
    words = re.split(r"[\s_]+", re.sub(r"^\d+[\W_]+|[\W_]+[\d.,]+k?$", "", name))
    return find_diagnosis(name) or find_diagnosis(
        " ".join(word for word in words if not LAYOUT_WORD_PATTERN.fullmatch(word.lower()))
    )


def _strip_layout_words(name: str) -> str:
    words = split_words(re.sub(r"\d+", " ", name))
    return " ".join(word for word in words if not LAYOUT_WORD_PATTERN.fullmatch(word))


def _list_ancestors(directory: Directory) -> list[Directory]:
    """Return `directory` and its ancestors below the root, the outermost first."""
    return [directory[: depth + 1] for depth in range(len(directory))]


def _group_siblings(directories: Iterable[Directory]) -> dict[Directory, list[Directory]]:
    siblings = defaultdict(list)
    for directory in sorted(directories):
        siblings[directory[:-1]].append(directory)
    return siblings


def _find_named_classes(nodes: set[Directory]) -> dict[Directory, Diagnosis]:
    """Return the `nodes` that are named after a diagnosis, except wrappers, in which the classes differ."""
    classes = {node: diagnosis for node in nodes if (diagnosis := parse_class_name(node[-1]))}
    parents, siblings = {node[:-1] for node in nodes}, _group_siblings(classes)
    descendants = defaultdict(list)
    for node in classes:
        for ancestor in _list_ancestors(node):
            descendants[ancestor].append(node)
    excluded, has_one_class = set(), len(set(classes.values())) == 1
    for node, diagnosis in classes.items():
        inner = [classes[other] for other in descendants[node] if other != node]
        has_siblings = len(siblings[node[:-1]]) > 1
        # The only class at its level, above either all the others or one that contradicts it.
        is_wrapper = (
            not has_siblings
            and node in parents
            and diagnosis.is_melanoma is not False
            and (
                has_one_class  # repeated in each split, as in train/melanoma/0 and val/melanoma/0
                or len(inner) + len(classes.keys() & _list_ancestors(node)) == len(classes)
                or combine_diagnoses([diagnosis, *inner]) is None
            )
        )
        # "other" and "misc" are classes only beside another.
        is_unrelated = not has_siblings and diagnosis.name == "Not melanoma" and "mel" not in node[-1].lower()
        if is_wrapper or is_unrelated or combine_diagnoses(inner) is None:
            excluded.add(node)
    return {node: diagnosis for node, diagnosis in classes.items() if node not in excluded}


def _parse_binary_name(name: str) -> str:
    """Return the class number, or the yes or no, that a directory's `name` gives, or the empty string."""
    if match := CLASS_NUMBER_PATTERN.fullmatch(name):
        return match[1]
    return name if parse_boolean(name) >= 0 else ""


def _label_by_numbers(directories: Sequence[Directory]) -> dict[Directory, str]:
    """Return the label of each of `directories` at the level whose names are class indices, or yes and no."""
    numbers = {directory: list(filter(None, map(_parse_binary_name, directory))) for directory in directories}
    levels = [
        {row[depth] for row in numbers.values() if depth < len(row)} for depth in range(max(map(len, numbers.values())))
    ]
    # Patients and batches are numbered too, but a list of classes starts at 0.
    depths = [depth for depth, names in enumerate(levels) if any(parse_boolean(name) == 0 for name in names)]
    if len(depths) > 1:
        depths = [depth for depth in depths if len(levels[depth]) == 2]
        if len(depths) != 1:
            raise UserError("Several levels of directories are numbered like classes. Name each after its diagnosis")
    labels = {directory: row[depths[0]] for directory, row in numbers.items() if depths and depths[0] < len(row)}
    for name in sorted({name for directory in labels for name in directory}):
        if mentions_other_cancer(name):
            raise UserError(
                f"The directories under {name}/ look like classes of another cancer, not of melanoma. Name each after "
                "its diagnosis"
            )
    return labels


def find_unknown_classes(images: Sequence[str]) -> list[str]:
    """Return sibling directories of `images` that are class codes, or differ in more than layout words."""
    nodes = {node for image in images for node in _list_ancestors(tuple(image.split("/")[:-1]))}
    for group in _group_siblings(nodes).values():
        is_numbered = len(group) <= MAX_CLASS_COUNT and all(CODED_CLASS_PATTERN.fullmatch(node[-1]) for node in group)
        if len({_strip_layout_words(node[-1]) for node in group} - {""}) > 1 or (is_numbered and len(group) > 1):
            return ["/".join(node) for node in group]
    return []


def _format_missing_label(directory: Directory, class_parents: set[Directory]) -> str:
    """Return the empty string if `directory`, which has no class, is a test set, and else a text that is no label."""
    test_depth = next((depth for depth, name in enumerate(directory) if is_test_path(name)), None)
    is_unlabelled = test_depth is not None and not any(map(_strip_layout_words, directory[test_depth + 1 :]))
    is_beside_classes = directory[:-1] in class_parents and test_depth != len(directory) - 1
    return "" if is_unlabelled and not is_beside_classes else UNLABELLED_DIRECTORY_PREFIX + ("/".join(directory) or ".")


def _may_name_class(name: str) -> bool:
    is_organising = not _strip_layout_words(name) and any(map(str.isalpha, name))
    return not is_organising and not PATIENT_PATH_PATTERN.search(name)


def read_directory_classes(images: Sequence[str]) -> list[str] | None:
    """Return the name of the directory that gives each of `images` its class, or None if no directory level varies.

    The names need not be diagnoses. Images with no class get a text as in `read_directory_labels`.
    """
    paths = [tuple(image.split("/")[:-1]) for image in images]
    names = {directory: list(filter(_may_name_class, directory)) for directory in set(paths)}
    depth_count = max(map(len, names.values()))
    levels = [{row[depth] for row in names.values() if depth < len(row)} for depth in range(depth_count)]
    depths = [depth for depth, level in enumerate(levels) if len(level) > 1]
    # Of `malignant/bcc`, the more specific diagnosis is the class.
    depths = [depth for depth in depths if sum(map(bool, map(parse_class_name, levels[depth]))) > 1][-1:] or depths
    if len(depths) > 1:
        choices = " or ".join(f"({format_list(sorted(levels[depth]), 3)})" for depth in depths[:2])
        raise UserError(f"The classes could be the directories {choices}. Give --labels a table of the classes")
    if not depths:
        return None
    labels = {}
    for directory, row in names.items():
        # A class may have no subdirectories where others do, as with `melanoma/` beside `benign/nevus/`.
        has_class = depths[0] < len(row) or bool(row and parse_class_name(row[-1]) and len(levels[len(row) - 1]) > 1)
        labels[directory] = row[: depths[0] + 1][-1] if has_class else _format_missing_label(directory, set())
    return [labels[path] for path in paths]


def read_directory_labels(images: Sequence[str]) -> list[str] | None:
    """Return the label text of each of `images` from its directories, or None if no directory names a class.

    An unlabelled image in a test directory gets the empty string. Any other gets a text that is not a label.
    """
    paths = [tuple(image.split("/")[:-1]) for image in images]
    directories = sorted(set(paths))
    classes = _find_named_classes({node for directory in directories for node in _list_ancestors(directory)})
    labels = {} if classes else _label_by_numbers(directories)
    for directory in directories:
        if diagnoses := [classes[node] for node in reversed(_list_ancestors(directory)) if node in classes]:
            is_doubted = directory not in classes and DOUBT_PATTERN.search(_strip_layout_words(directory[-1]))
            combined = None if is_doubted else combine_diagnoses(diagnoses)
            labels[directory] = combined.name if combined else f"conflicting directories {'/'.join(directory)}"
    if not labels:
        return None
    class_parents = {node[:-1] for node in classes}
    for directory in directories:
        if directory not in labels:
            labels[directory] = _format_missing_label(directory, class_parents)
    return [labels[path] for path in paths]


def drop_duplicate_directories(root: Path, images: Sequence[str]) -> list[str]:
    """Return `images` without each directory that repeats another of the same class and split, byte for byte."""
    names_by_directory = defaultdict(list)
    for image in images:
        directory, _, name = image.rpartition("/")
        names_by_directory[directory].append(name)
    originals: dict[tuple[object, ...], list[str]] = defaultdict(list)
    duplicates = set()
    for directory in sorted(names_by_directory, key=lambda directory: directory.count("/") + bool(directory)):
        names, parts = names_by_directory[directory], directory.split("/")
        diagnosis = next(filter(None, map(parse_class_name, reversed(parts))), None)
        is_name_significant = len(names) < MIN_FILE_COUNT_FOR_RENAMED_DUPLICATE or _parse_binary_name(parts[-1])
        first_file = root / directory / names[0]
        size = first_file.stat().st_size if first_file.is_file() else None
        key = (*names, size, diagnosis, is_test_path(directory), parts[-1].lower() if is_name_significant else "")
        if any(
            filecmp.cmpfiles(root / original, root / directory, names[:1], shallow=False)[0]
            and filecmp.cmpfiles(root / original, root / directory, names, shallow=False)[0] == names
            for original in originals[key][:MAX_COMPARED_DIRECTORY_COUNT]
        ):
            duplicates.add(directory)
        else:
            originals[key].append(directory)
    if duplicates:
        count = format_count(sum(len(names_by_directory[directory]) for directory in duplicates), "image")
        logger.info(f"Left out {count} in directories that repeat others: {format_list(sorted(duplicates), 3)}")
    return [image for image in images if image.rpartition("/")[0] not in duplicates]
