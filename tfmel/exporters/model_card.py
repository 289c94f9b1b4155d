"""The model card of an export, which documents its script, its models and their files."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tfmel.artifacts.results import RunResults
from tfmel.imaging.preprocessing import JPEG_QUALITY
from tfmel.inference.export_format import get_member_directory
from tfmel.inference.ood import OOD_THRESHOLD
from tfmel.inference.runtimes import MODEL_FILES, get_mean_output_name
from tfmel.inference.scorers import BlendScorer, NetworkScorer, Scorer
from tfmel.metrics.auc import compute_auc_if_defined
from tfmel.metrics.decisions import REPORTED_SENSITIVITIES, DecisionRules
from tfmel.utils.errors import format_count
from tfmel.utils.system import get_package_version
from tfmel.utils.version import __version__

MODEL_CARD_FILE, REQUIREMENTS_FILE = "model_card.md", "requirements.txt"
RUNTIME_PACKAGES = {
    "onnx": ["onnxruntime"],
    "litert": ["ai-edge-litert"],
    "keras": ["keras", "tensorflow"],
    "savedmodel": ["tensorflow"],
}
USAGES = {
    "keras": 'keras.saving.load_model("{file}").predict({listed})',
    "savedmodel": 'tf.saved_model.load("{file}").signatures["serving_default"]({named})["{output}"]',
    "onnx": 'onnxruntime.InferenceSession("{file}").run(None, dict({named}))[0]',
    "litert": 'ai_edge_litert.interpreter.Interpreter("{file}").get_signature_runner()({named})["{output}"]',
}
Differences = Mapping[Path, Mapping[str, float]]  # by a network's directory within the export, then by format


def render_requirements(formats: Sequence[str]) -> str:
    """Return the packages of the script, with the runtime that it prefers among `formats`."""
    runtime = next((RUNTIME_PACKAGES[name] for name in MODEL_FILES if name in formats), [])
    lines = ["# Pillow is pinned because its JPEG encoder is part of the preprocessing."]
    return "\n".join([*lines, f"pillow=={get_package_version('pillow')}", "numpy>=2", *runtime, ""])


def quote_text(text: str) -> str:
    """Return a user's `text` as a Markdown code span that is safe in a table."""
    return "`" + " ".join(text.replace("`", "'").replace("|", "/").split()) + "`"


def describe_views(network: NetworkScorer) -> str:
    kind = f"random ({network.views.policy})" if network.views.policy else "dihedral"
    return format_count(network.views.count, f"{kind} view") if network.views.count > 1 else "one view"


def list_models(scorer: Scorer, directory: Path = Path()) -> list[tuple[Path, Scorer]]:
    """Return `scorer` and its members at any depth, each after its directory."""
    members = enumerate(scorer.members)
    nested = [item for index, member in members for item in list_models(member, get_member_directory(directory, index))]
    return [(directory, scorer), *nested]


def describe_model(scorer: Scorer) -> str:
    if isinstance(scorer, NetworkScorer):
        folds = ", ".join(map(str, scorer.folds))
        return f"{scorer.model} at {scorer.size} px: the mean of fold {folds}, each over {describe_views(scorer)}"
    if isinstance(scorer, BlendScorer):
        weights = ", ".join(f"{weight:.3g}" for weight in scorer.blend.weights)
        return f"a blend of its members by {scorer.blend.method}, with the weights {weights}"
    return "gradient-boosted trees on the metadata" + " and its members' scores" * bool(scorer.members)


def render_columns(scorer: Scorer, rules: DecisionRules | None) -> str:
    """Return the section on the script's output."""
    task = scorer.task
    if task.is_multiclass:
        target = "The likeliest class; each `pred_CLASS` is a probability, as if all classes were equally common"
    else:
        target = f"The score of {quote_text(task.positive_class)}, from 0 to 1"
    ood = f"An image scoring above {OOD_THRESHOLD:g} is out of distribution, and gets no call"
    rows = {
        "`target`": target + ". `--calibrate` gives probabilities at the training data's prevalence" * bool(rules),
        "`fold_std`": "The standard deviation of the folds' scores",
        "`ood_score`, `is_ood`": ood if scorer.detects_ood else "Blank: this model has no feature statistics",
    }
    if not task.is_multiclass:
        rows["`flagged`"] = "With `--threshold`" + " or `--sensitivity`" * bool(rules) + ": 1 at or above the threshold"
    text = "| Column | Holds |\n|---|---|\n" + "".join(f"| {name} | {text} |\n" for name, text in rows.items())
    if rules and rules.thresholds:
        thresholds = ", ".join(f"{rules.find_threshold(aim):.4g} for {aim:.0%}" for aim in REPORTED_SENSITIVITIES)
        text += f"\nThe thresholds on the uncalibrated `target` are {thresholds} sensitivity. `export.json` has all.\n"
    return text


def render_network(directory: Path, network: NetworkScorer, differences: Mapping[str, float]) -> str:
    """Return the section on the model files of `network`, which are in `directory`."""
    (stored_size, remove_hair), output = network.preprocessing, get_mean_output_name(network.task)
    steps = [
        f"Decode the image. Decode a JPEG at the smallest of 1/8, 1/4 or 1/2 scale that keeps both sides at least "
        f"{stored_size} px, as Pillow's `draft` does.",
        "Turn it upright by its EXIF orientation, put any transparency on black, and convert its ICC profile to sRGB.",
        f"Resize its centre square to {stored_size} px with Pillow's bicubic filter and `reducing_gap=3`.",
        remove_hair and f"Remove hair by the method `{remove_hair}` of `imaging/hair_removal.py`.",
        f"Encode it with Pillow as a JPEG of quality {JPEG_QUALITY}, and decode that.",
        network.size != stored_size and f"Resize it to {network.size} px, bilinearly with antialiasing, and round.",
    ]
    numbered_steps = "\n".join(f"{number}. {step}" for number, step in enumerate(filter(None, steps), start=1))
    metadata = ""
    if network.encoder is not None:
        features = network.encoder.describe_features().items()
        metadata = f"\n`metadata` is float32 of shape (batch, {len(features)}), with -1 for a missing value:\n\n"
        metadata += "".join(
            f"{number}. {quote_text(f'{name}: {text}')}\n" for number, (name, text) in enumerate(features, 1)
        )
    names = list(network.input_shapes)
    fields = {"named": ", ".join(f"{name}={name}" for name in names), "output": output}
    fields["listed"] = f"[{', '.join(names)}]" if len(names) > 1 else names[0]
    files = {name: (directory / MODEL_FILES[name]).as_posix() for name in differences}
    table = "".join(
        f"| `{file}` | `{USAGES[name].format(file=file, **fields)}` | {differences[name]:.1e} |\n"
        for name, file in files.items()
    )
    column_count = len(network.task.classes) if network.task.is_multiclass else 1
    return f"""
## The files of {network.model}{f" in `{directory}`" if directory.parts else ""}

These are for a port to another language.
`pixels` is float32 of shape (batch, {network.size}, {network.size}, 3): RGB from 0 to 255.
Its preprocessing is `preprocess_image` in `tfmel_scoring/imaging/preprocessing.py`, and each step affects the score:

{numbered_steps}
{metadata}
Each file below returns `{output}`, of shape (batch, {column_count}): the folds' mean for the pixels given,
with no test-time views, calibration or out-of-distribution check.
The script averages {describe_views(network)}. For that it runs each
fold's own `foldK` file, signature or submodel, which returns `logits` and `embedding`.

| File | Scores with | Largest difference from tfmel, on generated images |
|---|---|---|
{table}"""


def render_model_card(
    results: RunResults, scorer: Scorer, rules: DecisionRules | None, differences: Differences
) -> str:
    """Return the model card of `scorer`, from the run with `results` and `rules`, as Markdown."""
    models, task = list_models(scorer), scorer.task
    score = "It has no validation score."
    if results.oof is not None:
        oof = results.get_main_oof()
        oof = oof[oof.fold.isin(scorer.folds)] if isinstance(scorer, NetworkScorer) else oof
        if (auc := compute_auc_if_defined(oof.target.to_numpy(), task.read_scores(oof))) is not None:
            score = f"Its out-of-fold {'macro ' * task.is_multiclass}AUC is {auc:.4f}, on {len(oof):,} images."
    columns = scorer.metadata_fields
    metadata = f"\nAdd `--metadata TABLE.csv`, with `image_name` and {', '.join(map(quote_text, columns))}." * bool(
        columns
    )
    descriptions = "".join(f"- `{directory.as_posix()}/`: {describe_model(model)}.\n" for directory, model in models)
    networks = [
        render_network(path, model, differences[path]) for path, model in models if isinstance(model, NetworkScorer)
    ]
    return f"""# Skin-lesion classifier: {task.name}

The classes are {", ".join(map(quote_text, task.classes))}. {score}
Other cameras and clinics may score far worse. Exported by tfmel {__version__} for research; it is not a medical device.
The licence of its training images may bind it.

{descriptions}
## Scoring images

With Python 3.12 or later, this gives the scores of `tfmel predict`:

```
pip install -r {REQUIREMENTS_FILE}
python predict.py IMAGE_OR_DIRECTORY... --out scores.csv
```
{metadata}
DICOM needs `pydicom` too, and HEIC `pi-heif`.

{render_columns(scorer, rules)}{"".join(networks)}"""
