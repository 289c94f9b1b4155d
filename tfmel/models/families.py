"""The built-in backbone families."""

from tfmel.models import alexnet, convnext, efficientnet, resnet, vit


def register_families() -> None:
    """Register every built-in backbone."""
    for family in (efficientnet, convnext, vit, resnet, alexnet):
        family.register_variants()
