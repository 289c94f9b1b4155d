"""The diagnosis ontology in `diagnoses.csv`, and the lookup of text in it.

The file holds the ISIC Archive's diagnosis hierarchy, extended with the terms of other public data sets. A parent
precedes its children, and a blank flag or category is inherited from it.
"""

import csv
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

from tfmel.datasets.parsing import SITE_WORDS, split_words

ONTOLOGY_PATH = Path(__file__).with_name("diagnoses.csv")
FLAG_VALUES = {"yes": True, "no": False}
SPELLINGS = {"nevi": "nevus", "keratoses": "keratosis", "metastases": "metastasis", "tumour": "tumor"}
# Words that refine a diagnosis and change neither of its flags.
QUALIFIER_PATTERN = re.compile(
    r"a|an|the|of|on|in|situ|nos|type|subtype|left|right|upper|lower|skin|cutaneous|primary|invasive|early|recurrent"
    r"|superficial|spreading|nodular|micronodular|infiltrat(ing|ive)|morph[eo]+[ai]form|sclerosing|desmoplastic"
    r"|lentiginous|amelanotic|pigmented|mucosal|subungual|nevoid|spitzoid|ulcerated|irritated|inflamed|cellular"
    r"|hypertrophic|compound|junctional|(intra)?dermal|melanocytic|congenital|atypical|dysplastic|(mild|severe)(ly)?"
    r"|moderate(ly)?|atypia|well|poorly|differentiated|breslow|thickness|pt[1-4][ab]?|ptis"
)
MEASUREMENT_PATTERN = re.compile(
    r"((less|more) than |[<>≤≥]=? ?|[\d.,]+ ?(to|-) ?)?\d+([.,]\d+)? ?mm\b|\b(clark level|stage) ([1-5]|[iv]+)[a-c]?\b"
)
# A term with one of these matches only verbatim: "non-invasive melanoma" must not reduce to "non melanoma".
NEGATIONS = {"no", "non", "not", "negative", "free", "excluded", "ruled", "without"}
DOUBT_PATTERN = re.compile(r"[?!~≠¬]|-\W*$")
SEPARATOR_PATTERN = re.compile(r"[(),;/+&:]|\b(?:and|or|with)\b")
CANCER_STEM_PATTERN = re.compile(r"[ck]ar[cz]inom|sar[ck]om|l[iy](mph|nf)om|basaliom|spinaliom", re.IGNORECASE)
MAX_TERM_LENGTH = 3  # in words


@dataclass(frozen=True)
class Diagnosis:
    """A term of the ontology. A flag is None where the term does not determine it."""

    name: str = ""
    is_melanoma: bool | None = None
    is_malignant: bool | None = None
    category: str = ""  # one of `DIAGNOSES`, or empty
    root: str = ""  # the name of the top-level ancestor

    @property
    def is_indeterminate(self) -> bool:
        """Whether a pathologist could not decide if the lesion is a melanoma."""
        return self.root == "Indeterminate" and self.is_melanoma is None


def _split_term(text: str) -> list[str]:
    """Return the words of `text` in the singular and in American spelling."""
    words = (word.replace("ae", "e").replace("oei", "ei") for word in split_words(re.sub(r"['\u2019]s\b", "", text)))
    return [SPELLINGS.get(word) or re.sub(r"(?<=..[aelnrt])s$", "", word) for word in words]


@cache
def load_ontology() -> dict[str, Diagnosis]:
    """Return every name and synonym with its diagnosis."""
    terms: dict[str, Diagnosis] = {}
    with ONTOLOGY_PATH.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            parent = terms[row["parent"]] if row["parent"] else Diagnosis(root=row["name"])
            diagnosis = Diagnosis(
                row["name"],
                FLAG_VALUES.get(row["melanoma"], parent.is_melanoma),
                FLAG_VALUES.get(row["malignant"], parent.is_malignant),
                row["category"] or parent.category,
                parent.root,
            )
            terms |= dict.fromkeys(filter(None, [row["name"], *row["synonyms"].split("|")]), diagnosis)
    return terms


@cache
def _build_indexes() -> tuple[dict[str, Diagnosis], dict[frozenset[str], Diagnosis]]:
    """Return the terms by their concatenated words, and those with no negation by their set of words."""
    by_text, by_words = {}, {}
    for term, diagnosis in load_ontology().items():
        words = _split_term(term)
        by_text["".join(words)] = by_text["".join(split_words(term))] = diagnosis
        if NEGATIONS.isdisjoint(words):
            by_words[frozenset(words)] = diagnosis
    return by_text, by_words


def _remove_qualifiers(words: Sequence[str]) -> list[str]:
    return [word for word in words if word not in SITE_WORDS and not QUALIFIER_PATTERN.fullmatch(word)]


def _find_term(words: Sequence[str]) -> Diagnosis | None:
    by_text, by_words = _build_indexes()
    if exact := by_text.get("".join(words)) or by_words.get(frozenset(words)):
        return exact
    core = frozenset(_remove_qualifiers(words))
    for behaviour, is_malignant in (("", None), ("benign", False), ("malignant", True)):
        found = by_words.get(core - {behaviour})
        # A top-level term takes no qualifier: "other melanocytic" may be a melanoma.
        if found and found.name != found.root and is_malignant in (None, found.is_malignant):
            return found
    return None


def combine_diagnoses(diagnoses: Iterable[Diagnosis]) -> Diagnosis | None:
    """Return what `diagnoses` of one lesion say together, or None if they disagree on melanoma."""
    ordered = sorted(
        diagnoses, key=lambda item: (not item.category, item.is_melanoma is None, not item.is_indeterminate)
    )
    if len({item.is_melanoma for item in ordered} - {None}) > 1:
        return None
    if not ordered:
        return Diagnosis()
    is_malignant = next((item.is_malignant for item in ordered if item.is_malignant is not None), None)
    return replace(ordered[0], is_malignant=is_malignant)


def mentions_other_cancer(text: str) -> bool:
    """Return whether the free `text` mentions a cancer, and does not mention melanoma. It is no basis for a label."""
    words = _split_term(text)
    spans = (words[start : start + length] for start in range(len(words)) for length in range(1, MAX_TERM_LENGTH + 1))
    terms = list(filter(None, map(_find_term, spans)))
    if "melanom" in text.lower() or any(term.is_melanoma for term in terms):
        return False
    return bool(CANCER_STEM_PATTERN.search(text)) or any(
        item.is_malignant and item.is_melanoma is False for item in terms
    )


@lru_cache(2**14)
def find_diagnosis(text: str) -> Diagnosis | None:
    """Return the diagnosis that `text` names, or None unless every word is understood.

    Case, punctuation, word order and qualifiers such as a subtype, a thickness or a site are ignored. Of a path such as
    `Benign::Cysts::Milium` the deepest known level counts. A list counts only if its terms agree on melanoma.
    """
    if "::" in text:
        return next(filter(None, map(find_diagnosis, reversed(text.split("::")))), None)
    if DOUBT_PATTERN.search(text):
        return None
    text = MEASUREMENT_PATTERN.sub(" ", text.lower().replace("_", " "))
    if found := _find_term(_split_term(text)):
        return found
    parts = [words for words in map(_split_term, SEPARATOR_PATTERN.split(text)) if _remove_qualifiers(words)]
    terms = list(filter(None, map(_find_term, parts)))
    if len(terms) != len(parts) or len({term.is_melanoma for term in terms}) != 1:
        return None
    return combine_diagnoses(terms)
