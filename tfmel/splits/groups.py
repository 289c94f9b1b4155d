"""Group links: two images are linked by a shared name, patient or lesion, or by duplicate content."""

import re
from collections.abc import Callable
from unicodedata import normalize

import numpy as np
import pandas as pd

from tfmel.datasets.parsing import ISIC_ID_PATTERN
from tfmel.splits.duplicates import group_duplicates, label_components

NO_KEY = -1
ATTRIBUTES = ("sex", "age_approx", "target")
MAX_AGE_DIFFERENCE = 15  # in years, since a patient ages between visits
MIN_NAME_AGREEMENT, MIN_LESION_AGREEMENT = 0.9, 0.75
MIN_COLLISIONS_TO_SEPARATE = 10  # fewer could disagree through typos alone
ID_TOKEN_PATTERN = re.compile(r"\d+|[^\W\d_]+")


def find_group_links(
    table: pd.DataFrame, perceptual_hashes: np.ndarray, partitions: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """Return, for each link type, a key for each row. Rows with equal keys, other than NO_KEY, are linked.

    A false link costs a few training images and a missed link leaks, so ambiguous ids are linked.

    Args:
        table: The `image_name`, `patient_id`, `lesion_id`, `source` and ATTRIBUTES of each image.
        perceptual_hashes: One for each row.
        partitions: See `group_duplicates`.
    """
    content = group_duplicates(perceptual_hashes, partitions)
    patients = encode_ids(normalize_ids(table.patient_id))
    rows = table[["source", *ATTRIBUTES]].reset_index(drop=True).assign(content=content, patient=patients)
    names = np.array([name.lower().removesuffix("_downsampled") for name in table.image_name.tolist()], object)
    lesions = qualify_lesion_ids(normalize_ids(table.lesion_id), patients)
    return {
        "name": link_across_sources(rows.assign(id=names), table.image_name, share_image_names),
        "patient": patients,
        "lesion": link_across_sources(rows.assign(id=lesions), table.lesion_id, share_lesion_ids),
        "content": content,
    }


def find_first_occurrences(keys: np.ndarray) -> np.ndarray:
    """Return, for each row, the first row with the same value of `keys`."""
    _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first_rows[inverse]


def merge_group_links(*keys: np.ndarray) -> np.ndarray:
    """Return a label for each row, shared by all rows that a path of equal `keys` connects."""
    rows = np.arange(len(keys[0]))
    edges = [np.where(key == NO_KEY, rows, find_first_occurrences(key)) for key in keys]
    return label_components(len(rows), np.tile(rows, len(keys)), np.concatenate(edges))


def normalize_id(text: str) -> str:
    """Return the id `text` without case, punctuation, spaces or leading zeros: 'P-007' and 'p7' are equal."""
    tokens = ID_TOKEN_PATTERN.findall(normalize("NFKC", text).casefold())
    numbers_delimited = [f"<{token.lstrip('0')}>" if token.isdecimal() else token for token in tokens]
    return "".join(numbers_delimited) or text


def normalize_ids(ids: pd.Series) -> np.ndarray:
    """Apply `normalize_id` once to each distinct value of `ids`."""
    codes, unique_ids = pd.factorize(ids)
    return np.array([normalize_id(text) for text in unique_ids.tolist()], object)[codes]


def encode_ids(ids: np.ndarray) -> np.ndarray:
    """Return an integer key for each of `ids`, or NO_KEY for an empty one."""
    return np.where(ids == "", NO_KEY, pd.factorize(ids)[0])


def qualify_lesion_ids(lesions: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """Prefix `lesions` with `patients` if lesions are numbered within each patient, as in 1, 2, 1, 1, 2, 3.

    Linking every patient's lesion 1 would merge the whole data set into one group.
    """
    has_both = (lesions != "") & (patients != NO_KEY)
    patient_counts = pd.Series(patients[has_both]).groupby(lesions[has_both]).transform("nunique")
    # A lesion that two clinics saw has two patient ids.
    is_shared = (patient_counts > 2).to_numpy()
    if is_shared.sum() <= len(is_shared) / 2:
        return lesions
    return np.where(has_both, patients.astype(str).astype(object) + "/" + lesions, lesions)


def link_across_sources(
    rows: pd.DataFrame, raw_ids: pd.Series, share_ids: Callable[[pd.DataFrame, float | None], bool]
) -> np.ndarray:
    """Return a key for the `id` of each of `rows`. Equal ids are always linked within a source.

    Args:
        rows: The `id`, `source`, `content`, `patient` and ATTRIBUTES of each image.
        raw_ids: The ids as written. Those in ISIC's format are linked across all sources.
        share_ids: Decides for the other ids of two sources. It receives a row for each id that both use, and the
            fraction of their duplicate images that have equal ids, or None if they have no duplicates.
    """
    keys, has_id = np.full(len(rows), NO_KEY), (rows.id != "").to_numpy()
    rows = rows.assign(raw_id=raw_ids.to_numpy())[has_id]
    nodes = rows.groupby(["source", "id"], sort=False).ngroup().to_numpy()
    collisions = pair_across_sources(rows.assign(node=nodes).drop_duplicates("node"), "id")
    duplicates = pair_across_sources(rows.drop_duplicates(["source", "content"]), "content")
    id_agreement = (duplicates.id_x == duplicates.id_y).groupby([duplicates.source_x, duplicates.source_y]).mean()

    is_linked = np.array([ISIC_ID_PATTERN.match(text) is not None for text in collisions.raw_id_x.tolist()], bool)
    for sources, indices in collisions.groupby(["source_x", "source_y"]).indices.items():
        is_linked[indices] |= share_ids(collisions.iloc[indices], id_agreement.get(sources))
    first, second = (collisions[column].to_numpy("int64")[is_linked] for column in ("node_x", "node_y"))
    keys[has_id] = label_components(len(keys), first, second)[nodes]
    return keys


def pair_across_sources(rows: pd.DataFrame, column: str) -> pd.DataFrame:
    """Return each pair of `rows` from different sources that are equal in `column`, with suffixes _x and _y."""
    repeated = rows[rows[column].duplicated(keep=False)]
    pairs = repeated.merge(repeated, on=column)
    return pairs[pairs.source_x < pairs.source_y]


def compare_attribute(collisions: pd.DataFrame, attribute: str) -> tuple[pd.Series, pd.Series]:
    """Return the first source's values of `attribute` in `collisions` where both have one, and whether they agree."""
    values = collisions[[f"{attribute}_x", f"{attribute}_y"]]
    values = values[(values.notna() & (values != "")).all(axis=1)]
    first, second = values.iloc[:, 0], values.iloc[:, 1]
    return first, (first - second).abs() <= MAX_AGE_DIFFERENCE if attribute == "age_approx" else first == second


def share_image_names(collisions: pd.DataFrame, id_agreement: float | None) -> bool:
    """Return whether the names in `collisions` identify the same images in two sources. See `link_across_sources`."""
    if id_agreement is not None:
        return id_agreement >= 0.5
    comparisons = [compare_attribute(collisions, attribute) for attribute in ATTRIBUTES]
    if any(len(agrees) and agrees.mean() < MIN_NAME_AGREEMENT for _, agrees in comparisons):
        return False
    # Without evidence, plain numbers are each source's own counter. Duplicates among them are linked by content.
    return any(values.nunique() > 1 for values, _ in comparisons) or not all(map(str.isdigit, collisions.id))


def share_lesion_ids(collisions: pd.DataFrame, id_agreement: float | None) -> bool:
    """Return True unless the lesion ids in `collisions` are evidently unrelated and would chain patients together.

    Two independent lesion counters link each patient to several others, and those to more, until one group holds most
    of the images. Without patient ids there is no such chain. See `link_across_sources` for `id_agreement`.
    """
    patients = collisions[["patient_x", "patient_y"]]
    if (
        len(collisions) < MIN_COLLISIONS_TO_SEPARATE
        or (patients == NO_KEY).all(axis=None)
        or (id_agreement or 0) >= 0.5
    ):
        return True
    # If the lesions are the same, the two sources' patient ids correspond one to one, even if they differ.
    patient_pairs = patients[(patients != NO_KEY).all(axis=1)].drop_duplicates()
    if patient_pairs.nunique().min() < MIN_LESION_AGREEMENT * len(patient_pairs):
        return False
    agreements = [compare_attribute(collisions, attribute)[1] for attribute in ATTRIBUTES]
    return all(
        len(agrees) < MIN_COLLISIONS_TO_SEPARATE or agrees.mean() >= MIN_LESION_AGREEMENT for agrees in agreements
    )
