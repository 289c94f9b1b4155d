"""The configs and models that `--help` lists. Reading the registries would import NumPy; a test keeps both alike."""

import click

CONFIGS = {
    "fast": "EfficientNet-B0 for one short cycle. Start here",
    "best": "Two EfficientNet-B0 networks a fold, at 224 px",
    "robust": "ConvNeXt-T with strong augmentation, for another clinic",
    "published": "The published solution's best model",
    "published-{b0,b2-256,b5,resnet18,alexnet}": "Its other networks",
    "winner": "A model of the contest's winners",
    "tpu": "`published` with a batch for a TPU",
    "demo": "A tiny network, for checking a set-up",
    "tabular": "XGBoost, for `tfmel tabular`",
    "published-tabular": "The published solution's XGBoost model",
}
MODELS = (
    "efficientnet-b{0,1,2,3,4,5,6,7}",
    "efficientnetv2-{s,m,l}",
    "convnext-{atto,femto,pico,nano,tiny,small,base}",
    "convnextv2-{atto,femto,pico,nano,tiny,small,base}",
    "vit-{tiny,small,base,large}{,-384}",
    "dinov2-{small,base,large}{,-reg}",
    "resnet{18,34,50}",
    "alexnet",
    "tiny",
)


def write_choices(formatter: click.HelpFormatter) -> None:
    """Add the sections of configs and models to the help in `formatter`."""
    with formatter.section("Configs (--config NAME)"):
        formatter.write_dl(list(CONFIGS.items()), col_max=22)
    with formatter.section("Models (--set model=NAME; `tfmel weights --list` has their timm names)"):
        formatter.write_text("\b\n" + "\n".join(MODELS))


class Command(click.Command):
    """Lists the choices if it trains a network."""

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if self.name in ("train", "tune"):
            write_choices(formatter)
        super().format_epilog(ctx, formatter)


class Group(click.Group):
    """Lists the choices after the commands."""

    command_class = Command

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        write_choices(formatter)
