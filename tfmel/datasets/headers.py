"""The roles that a table's columns play, and the headers of each."""

import re
from collections.abc import Mapping
from itertools import product

from tfmel.records.columns import normalize_header

ID_SUFFIXES = ("id", "", "identifier", "no", "nr", "num", "number", "code")


def _join_id_headers(*nouns: str) -> str:
    return " ".join(map("".join, product(nouns, ID_SUFFIXES)))


# In order of precedence. A role with a flag is named after it.
HEADERS = {
    "name": "image_name image_id isic_id image file_name filename image_path file_path image_file file path img_id "
    "img name id",
    "target": "target is_melanoma melanoma mel label class",
    "diagnosis": "diagnosis dx diagnostic disease diagnosis_full iddx_full final_diagnosis histological_diagnosis "
    "histopathological_diagnosis histopathology_diagnosis pathology_diagnosis histopathology histology pathology "
    "histology_result histopathology_result pathology_result pathology_report path_report biopsy_result "
    "biopsy_diagnosis histo diagnose histologie diagnostico diagnosi",
    "malignancy": "benign_malignant malignant is_malignant malignancy cancer is_cancer",
    "patient": _join_id_headers("patient", "subject", "participant", "person", "pat", "pt", "individual")
    + " id_patient pid mrn medical_record_number hospital_number nhs_number anon_id pseudonym "
    + _join_id_headers("case"),
    "lesion": _join_id_headers("lesion") + " id_lesion mole_id",
    "fold": "fold kfold",
    "tfrecord": "tfrecord",
    "split": "split",
    "sex": "sex gender patient_sex patient_gender",
    "age": "age_approx age age_approximate age_years patient_age age_at_diagnosis age_group",
    "site": "anatom_site_general_challenge anatom_site_general localization site anatom_site anatom_site_1 "
    "localisation anatomical_site anatomic_site body_site body_part lesion_site lesion_location location region",
    "width": "width",
    "height": "height",
    "file_size": "file_size",
}
# Other spellings of a patient id's normalised header, such as "Patient ID (anonymised)" and "Hospital No".
PATIENT_HEADER_PATTERN = re.compile(
    r"(anon[a-z]*|pseudo[a-z]*|hashed|unique|study|id)?(patient(en)?|paciente|paziente|subj(ect)?|participant|donor)"
    r"(u?u?id|identifier|no|nr|num|number|nummer|code|key|ref|reference|hash)*(anon[a-z]*|pseudo[a-z]*|hashed)?"
    r"|(hospital|nhs|chart|ur|medicalrecord)(no|nr|num|number)"
)
# The levels of ISIC's hierarchy, as the Archive and ISIC 2024 name them.
HIERARCHY_HEADERS = [f"{prefix}{level}" for prefix in ("diagnosis", "iddx") for level in range(1, 6)]
SCORE_HEADERS = ("pred", "preds", "prediction", "oof", "oofpred", "probability", "prob", "score")


def list_headers(role: str, overrides: Mapping[str, str]) -> list[str]:
    """Return the normalised headers of `role` in order of precedence. `overrides` maps roles to headers."""
    reserved = {normalize_header(header) for header in overrides.values()}
    defaults = [header for header in map(normalize_header, HEADERS[role].split()) if header not in reserved]
    # A flag may name a column of only one of several tables; the others keep their default headers.
    return [normalize_header(overrides[role]), *defaults] if role in overrides else defaults


def parse_column_overrides(keywords: Mapping[str, str | None]) -> dict[str, str]:
    """Convert `keywords` such as `name_column="photo"` to a mapping of roles to headers."""
    for keyword in keywords:
        if not keyword.endswith("_column") or keyword.removesuffix("_column") not in HEADERS:
            raise TypeError(f"unexpected keyword argument {keyword!r}")
    return {keyword.removesuffix("_column"): header for keyword, header in keywords.items() if header}
