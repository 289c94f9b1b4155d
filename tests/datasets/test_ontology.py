"""The diagnosis ontology, and properties of label reading."""

import csv
import random

import pandas as pd
import pytest

from tfmel.config.categories import DIAGNOSES
from tfmel.datasets.ingestion import ingest_dataset
from tfmel.datasets.ontology import ONTOLOGY_PATH, find_diagnosis, load_ontology

TERMS = load_ontology()
MELANOMAS = [term for term, diagnosis in TERMS.items() if diagnosis.is_melanoma]
OTHER_CANCERS = [term for term, item in TERMS.items() if item.is_malignant and item.is_melanoma is False]
BENIGN_TERMS = [term for term, diagnosis in TERMS.items() if diagnosis.is_malignant is False]


def get_flags(diagnosis):
    return diagnosis and (diagnosis.is_melanoma, diagnosis.is_malignant, diagnosis.category)


def respell(rng, text):
    return rng.choice([str.lower, str.upper, str.title])(text).replace(" ", rng.choice([" ", "_", "-", "  "]))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("angiosarcoma", (False, True, "")),
        ("negative for melanoma", (False, None, "")),
        ("NotMelanoma", (False, None, "")),
        ("melanosis", (False, False, "")),
        ("Superficial spreading melanoma, Breslow 0,8 mm, left arm", (True, True, "melanoma")),
        ("melanoma (0.76 to 1.5 mm)", (True, True, "melanoma")),
        ("nodular-melanoma-(nm)", (True, True, "melanoma")),
        ("Basal cell carcinoma (BCC)", (False, True, "BCC")),
        ("Bowen's disease", (False, True, "SCC")),
        ("Seborrhoeic keratoses", (False, False, "BKL")),
        ("benign compound naevi", (False, False, "nevus")),
        ("nevus, no melanoma", (False, False, "nevus")),
        ("actinic keratosis", (False, None, "AK")),
        ("MELTUMP", (None, None, "")),
        ("Benign::Cysts::A newer term", (False, False, "")),
        *(
            (text, None)
            for text in (
                *("non-invasive melanoma", "negative for invasive melanoma", "melanoma (-)", "melanoma: no"),
                *(
                    "melanoma or nevus",
                    "benign melanoma",
                    "malignant nevus",
                    "melanoma-like lesion",
                    "other melanocytic",
                ),
                *("melanoma_cancer_dataset", "2 mm", "left arm", "黒色腫", ""),
            )
        ),
    ],
)
def test_find_diagnosis_returns_flags_or_none(text, expected):
    assert get_flags(find_diagnosis(text)) == expected


def test_load_ontology_has_unique_terms_and_consistent_flags():
    rows = list(csv.DictReader(ONTOLOGY_PATH.read_text().splitlines()))
    assert len(TERMS) == sum(1 + len(list(filter(None, row["synonyms"].split("|")))) for row in rows)
    for diagnosis in TERMS.values():
        assert diagnosis.category in ("", *DIAGNOSES)
        assert bool(diagnosis.is_melanoma) == (diagnosis.category == "melanoma")
        assert diagnosis.is_malignant or not diagnosis.is_melanoma


def test_find_diagnosis_ignores_case_and_separators():
    rng = random.Random(0)
    for term, diagnosis in TERMS.items():
        assert get_flags(find_diagnosis(respell(rng, term))) == get_flags(diagnosis), term


@pytest.mark.parametrize(
    "template",
    [
        *("no {}", "not {}", "non-{}", "{}-free", "negative for {}", "{} excluded", "{}: negative", "without {}"),
        *("r/o {}", "{}?", "suspected {}", "history of {}", "{} vs nevus", "{} unlikely", "scar after {}", "kein {}"),
    ],
)
def test_find_diagnosis_never_reads_negation_or_doubt_as_melanoma(template):
    for term in MELANOMAS:
        diagnosis = find_diagnosis(template.format(term))
        assert diagnosis is None or diagnosis.is_melanoma is False, term


@pytest.mark.parametrize("seed", range(25))
def test_ingest_dataset_labels_only_melanomas_in_any_table_layout(tmp_path, seed):
    rng = random.Random(seed)
    terms = [*rng.sample(MELANOMAS, 4), *rng.sample(OTHER_CANCERS, 4), *rng.sample(BENIGN_TERMS, 4)]
    names = [f"photo{number}" for number in rng.sample(range(100), len(terms))]
    for name in names:
        (tmp_path / f"{name}.jpg").touch()
    name_header = rng.choice(["image", "Aufnahme", "DDI_file"])
    diagnoses = {rng.choice(["dx", "Disease", "Histology", "finding"]): [respell(rng, term) for term in terms]}
    positive, negative = rng.choice([("1", "0"), ("TRUE", "FALSE"), ("malignant", "benign"), ("yes", "no")])
    flags = {rng.choice(["target", "label", "malignant", "benign_malignant"]): [positive] * 8 + [negative] * 4}
    for index, columns in enumerate(
        rng.choice([[diagnoses], [diagnoses | flags], [diagnoses, flags], [flags, diagnoses]])
    ):
        table = pd.DataFrame({name_header: names, "age": range(len(names)), **columns})
        table = table.sample(frac=1, random_state=seed).sample(frac=1, axis=1, random_state=seed)
        table.to_csv(tmp_path / f"table{index}.csv", sep=rng.choice(",;\t"), index=False)
    dataset = ingest_dataset(tmp_path)
    assert not dataset.errors
    assert dataset.table.set_index("image_name").target.to_dict() == dict(zip(names, [1] * 4 + [0] * 8, strict=True))
