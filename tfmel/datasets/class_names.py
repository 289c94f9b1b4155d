"""Comparing, ordering and matching the names of classes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from unicodedata import normalize

from tfmel.datasets.ontology import find_diagnosis, load_ontology
from tfmel.datasets.parsing import normalize_category


def sort_naturally(names: Iterable[str]) -> list[str]:
    """Return `names` in alphabetical order, ignoring case, with `9` before `10`."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda match: match[0].zfill(20), name.casefold()), name))


def unify_spellings(names: Sequence[str]) -> dict[str, str]:
    """Map each of `names` to the most frequent of those that differ from it only in case or spacing."""
    counts: dict[str, int] = defaultdict(int)
    for name in names:
        counts[name] += 1
    spellings: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], len(name), name)):
        spellings.setdefault(normalize_category(name), normalize("NFC", name))
    return {name: spellings[normalize_category(name)] for name in counts}


@cache
def _list_ontology_terms() -> frozenset[str]:
    return frozenset(map(normalize_category, load_ontology()))


def is_synonym_or_subtype(name: str, class_name: str) -> bool:
    """Return whether the ontology shows that a lesion diagnosed as `name` belongs to the class `class_name`."""
    diagnosis, class_diagnosis = find_diagnosis(name), find_diagnosis(class_name)
    # The lookup ignores qualifiers, and a class such as "pigmented BCC" does not hold every BCC.
    if not diagnosis or not class_diagnosis or normalize_category(class_name) not in _list_ontology_terms():
        return False
    is_whole_category = bool(diagnosis.category) and class_diagnosis == find_diagnosis(diagnosis.category)
    return diagnosis == class_diagnosis or is_whole_category


def match_classes(names: Iterable[str], classes: Sequence[str]) -> dict[str, str]:
    """Map each of `names` that belongs to exactly one of `classes` to it, by spelling or else by the ontology."""
    classes_by_key, matches = {normalize_category(name): name for name in classes}, {}
    for name in names:
        if normalize_category(name) in classes_by_key:
            matches[name] = classes_by_key[normalize_category(name)]
            continue
        candidates = [class_name for class_name in classes if is_synonym_or_subtype(name, class_name)]
        synonyms = [class_name for class_name in candidates if find_diagnosis(class_name) == find_diagnosis(name)]
        if len(synonyms or candidates) == 1:
            matches[name] = (synonyms or candidates)[0]
    return matches
