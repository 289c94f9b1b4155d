"""Encoding a user's columns, and refusing those that reveal the label."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import rankdata

import tfmel
from tfmel.config.task import MELANOMA_TASK, Task
from tfmel.datasets.labelling import Labelling
from tfmel.datasets.metadata import fit_metadata_encoder, fit_metadata_scaling
from tfmel.datasets.metadata_encoder import MISSING, MetadataEncoder
from tfmel.datasets.standalone_tables import ingest_table
from tfmel.records.columns import format_cell

ROW_COUNT = 400
TARGETS = (np.arange(ROW_COUNT) % 5 == 0).astype(int)


def fit_column(cells, name="x", targets=TARGETS, task=MELANOMA_TASK):
    table = pd.DataFrame({f"table:{name}": pd.Series(list(map(format_cell, cells)), dtype=object), "target": targets})
    return fit_metadata_encoder(table.assign(group=table.index // 2), (), [name], task)


def flip_targets(rng, fraction):
    return TARGETS ^ (rng.random(ROW_COUNT) < fraction)


def test_numeric_column_is_encoded_by_rank_with_signs_and_gaps():
    values = np.random.default_rng(0).standard_cauchy(ROW_COUNT)
    encoder = fit_column(values)
    np.testing.assert_allclose(encoder.encode({"x": values})[:, 0], rankdata(values) / ROW_COUNT, atol=0.04)
    features = encoder.encode({"X": ["-1", "\u22121", "-1,0", -1.0, "<-1", "", "NA", None, np.nan, -1e9, 1e9]})[:, 0]
    assert len(set(features[:5])) == 1 and 0 < features[0] < 0.5 and features[5:].tolist() == [MISSING] * 4 + [0, 1]
    with pytest.raises(tfmel.UserError, match="'x' holds numbers, and 'large' is not one"):
        encoder.encode({"x": ["large"]})


def test_numeric_column_may_have_one_unit_throughout():
    plain, with_unit = (fit_column([text.format(n % 37 * 50) for n in range(ROW_COUNT)]) for text in ("{}", "{} mm"))
    np.testing.assert_array_equal(with_unit.encode({"x": ["300mm", "1\u00a0200"]}), plain.encode({"x": [300, 1200]}))
    with pytest.raises(tfmel.UserError, match="'3 cm' is not one"):
        with_unit.encode({"x": ["3 cm"]})


def test_categorical_column_is_one_hot_and_unknown_values_are_missing(capsys):
    encoder = fit_column(["Mild", "none", "mild", "severe", "Mild", "", "Mild"] * 57 + ["only one patient"])
    assert encoder.feature_names == ["x: Mild", "x: none", "x: severe"]
    table = {"x": ["MILD", "none", "", "new"]}
    assert encoder.encode(table).tolist() == [[1, 0, 0], [0, 1, 0], [MISSING] * 3, [MISSING] * 3]
    encoder.warn_about_unknown_categories(table)
    assert "1 value of 'x' that the model does not know, treated as missing: 'new'" in capsys.readouterr().out
    assert encoder.list_missing_columns({"y": [1]}) == ["x"] and not encoder.list_missing_columns(table)
    assert MetadataEncoder.from_stored(json.loads(json.dumps(encoder.to_stored()))) == encoder


def test_boolean_and_tick_columns_vary():
    for cells, new_cells in ((["yes", "No", "TRUE"] * 134, ["0", "Y"]), (["x", "", ""] * 134, ["", "X"])):
        encoder = fit_column(cells[:ROW_COUNT])
        features = encoder.encode({"x": new_cells})
        assert features.tolist() == [[0], [1]]
        assert fit_metadata_scaling(features, (), encoder.feature_names)["metadata.scale"].tolist() == [2]


def test_high_cardinality_column_keeps_its_frequent_values():
    cells = [f"code{value}" for value in np.random.default_rng(0).zipf(1.3, 5000)]
    (column,) = fit_column(cells, targets=np.arange(5000) % 5 == 0).columns
    assert len(column.categories) == 64 and column.categories[:2] == ("code1", "code2")


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"note {n}" for n in range(ROW_COUNT)], "identifier or free text"),
        (["same"] * ROW_COUNT, "the same for every training image"),
        ([*range(ROW_COUNT - 1), "3 mm"], r"mixes numbers with text \('3 mm'\)"),
        (["1,250", "950", "12", "7"] * 100, "thousands separator or decimals"),
        (["1.250", "950", "12", "7"] * 100, "thousands separator or decimals"),
    ],
)
def test_fit_metadata_encoder_rejects_unusable_column(cells, message):
    with pytest.raises(tfmel.UserError, match=message):
        fit_column(cells)


LEAKING_COLUMNS = {
    "copy": lambda rng: TARGETS,
    "inverted": lambda rng: 1 - TARGETS,
    "outcome": lambda rng: np.where(flip_targets(rng, 0.01), "A", "B"),
    "lab": lambda rng: np.where(flip_targets(rng, 0.08), "malignant", "benign"),
    "Biopsy result": lambda rng: np.where(flip_targets(rng, 0.08), "positive", "negative"),
    "code": lambda rng: np.where(TARGETS, rng.choice([3, 8], ROW_COUNT), rng.choice([1, 5, 9], ROW_COUNT)),
    "score": lambda rng: TARGETS + rng.normal(0, 0.15, ROW_COUNT),
    "thickness": lambda rng: np.where(TARGETS, rng.random(ROW_COUNT), np.nan),
    "sometimes measured": lambda rng: np.where(TARGETS & (rng.random(ROW_COUNT) < 0.2), rng.random(ROW_COUNT), np.nan),
    "zero if benign": lambda rng: TARGETS * (rng.random(ROW_COUNT) < 0.7) * rng.random(ROW_COUNT),
    "only for benign": lambda rng: np.where(TARGETS | (rng.random(ROW_COUNT) < 0.5), "", "flat"),
    "surgeon": lambda rng: np.where(TARGETS | (rng.random(ROW_COUNT) < 0.4), rng.choice(["A", "B"], ROW_COUNT), ""),
    "report": lambda rng: np.where(TARGETS, [f"report {n}" for n in range(ROW_COUNT)], "nothing found"),
    "NV": lambda rng: (1 - TARGETS) * (rng.random(ROW_COUNT) < 0.5),
    "dx_type": lambda rng: np.where(TARGETS | (rng.random(ROW_COUNT) < 0.5), "histo", "follow_up"),
}
HONEST_COLUMNS = {
    "diameter": lambda rng: 2.3 * TARGETS + rng.normal(0, 1, ROW_COUNT),
    "rounded": lambda rng: (5 * TARGETS + rng.normal(10, 2, ROW_COUNT)).round(),
    "sign": lambda rng: flip_targets(rng, 0.12),
    "clinical impression": lambda rng: np.where(flip_targets(rng, 0.12), "melanoma", "nevus"),
    "gaps": lambda rng: np.where(rng.random(ROW_COUNT) < 0.6 - 0.3 * TARGETS, np.nan, rng.random(ROW_COUNT)),
    "rarely filled": lambda rng: np.where(rng.random(ROW_COUNT) < 0.03, rng.random(ROW_COUNT), np.nan),
    "postcode": lambda rng: [f"area{value}" for value in rng.integers(80, size=ROW_COUNT)],
}


@pytest.mark.parametrize("name", LEAKING_COLUMNS)
def test_fit_metadata_encoder_refuses_leaking_column_by_name(name):
    for seed in range(5):
        with pytest.raises(tfmel.UserError, match=f"The column '{name}' gives the label away"):
            fit_column(LEAKING_COLUMNS[name](np.random.default_rng(seed)), name)


@pytest.mark.parametrize("name", HONEST_COLUMNS)
def test_fit_metadata_encoder_accepts_honest_column(name):
    for seed in range(5):
        assert fit_column(HONEST_COLUMNS[name](np.random.default_rng(seed)), name).feature_names


def test_fit_metadata_encoder_refuses_a_column_filled_for_some_classes():
    targets, task = np.arange(ROW_COUNT) % 4, Task("multiclass", tuple("abcd"))
    with pytest.raises(tfmel.UserError, match="filled almost only for classes other than"):
        fit_column(np.where(targets < 2, np.arange(ROW_COUNT) % 7, np.nan), targets=targets, task=task)


@pytest.mark.parametrize(
    ("name", "message"), [("diagnosis", "label away"), ("fold", "identifies images"), ("part", "no column 'part'")]
)
def test_fit_metadata_encoder_refuses_fixed_columns(name, message):
    table = pd.DataFrame({"target": TARGETS, "diagnosis": "", "fold": 0, "part": 0, "group": 0})
    with pytest.raises(tfmel.UserError, match=message):
        fit_metadata_encoder(table, (), [name], MELANOMA_TASK)


def test_fit_metadata_encoder_ignores_external_rows_without_the_column():
    main = pd.DataFrame({"table:x": list("12345678") * 50, "target": TARGETS, "group": range(ROW_COUNT)})
    table = pd.concat([main, pd.DataFrame({"target": 1, "group": range(1000, 1300)})], ignore_index=True)
    features = fit_metadata_encoder(table, (), ["x"], MELANOMA_TASK).encode(table)
    assert (features[:ROW_COUNT] >= 0).all() and (features[ROW_COUNT:] == MISSING).all()


@pytest.mark.parametrize("task", ["melanoma", "multiclass"])
def test_leak_check_divides_the_columns_of_ham10000(task, data):
    dataset = ingest_table(data / "ham128/HAM10000_metadata.csv", {}, Labelling.from_options(task))
    table = dataset.table.assign(group=dataset.table.lesion_id)
    assert len(fit_metadata_encoder(table, (), ["age", "sex", "localization"], dataset.task).columns) == 3
    for name in ("dx", "dx_type"):
        with pytest.raises(tfmel.UserError, match=f"'{name}' gives the label away"):
            fit_metadata_encoder(table, (), [name], dataset.task)
