"""The table of `tfmel weights --list`."""

from tfmel.config.registries import BACKBONES
from tfmel.models.hub import find_local_weights


def format_backbone_table() -> str:
    """Return each backbone's name and default weights, and whether they are available offline."""
    rows = [("model", "default weights", "")]
    for name, backbone in BACKBONES.entries.items():
        if backbone.weights:
            rows.append((name, backbone.weights, "downloaded" if find_local_weights(backbone.weights, name) else ""))
        else:
            rows.append((name, "from its plugin" if backbone.build_spec().is_keras_model else "none", ""))
    name_width, weights_width = (max(len(row[column]) for row in rows) for column in range(2))
    lines = [f"{name:{name_width}}  {weights:{weights_width}}  {status}".rstrip() for name, weights, status in rows]
    hint = "`model` also takes the timm name of any of these architectures, such as convnext_tiny.in12k_ft_in1k"
    return "\n".join([*lines, hint])
