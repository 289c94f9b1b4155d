"""The backbones, losses and augmentation policies that a config can name. Imports no framework."""

import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tfmel.utils.errors import UserError, find_closest_match

NAME_PATTERN = re.compile(r"\w[\w-]*")
TIMM_NAME_PATTERN = re.compile(r"(hf[_-]hub:)?(timm/)?(?P<architecture>\w+)(\.(?P<tag>\w+))?")


class Registry[Entry]:
    """The values of one config key.

    Args:
        key: The config key.
        register_name: The public function that adds an entry, for error messages.
        builtin_loader: The `module:function` that registers the built-in entries. They are defined in packages that
            import this one, so it is called on first use.
    """

    def __init__(self, key: str, register_name: str, builtin_loader: str) -> None:
        self.key, self.register_name, self.builtin_loader = key, register_name, builtin_loader
        self._entries: dict[str, Entry] | None = None
        self.builtin_names: frozenset[str] = frozenset()

    @property
    def entries(self) -> dict[str, Entry]:
        if self._entries is None:
            register_builtins = pkgutil.resolve_name(self.builtin_loader)
            self._entries = {}
            register_builtins()
            self.builtin_names = frozenset(self._entries)
        return self._entries

    @property
    def has_builtins(self) -> bool:
        """False only while the built-in entries are being registered."""
        return bool(self.entries and self.builtin_names)

    def register(self, name: str, entry: Entry) -> None:
        """Add `entry`, or replace an earlier plugin's, so that a notebook cell can run twice."""
        if not isinstance(name, str) or not NAME_PATTERN.fullmatch(name):
            raise UserError(f"{self.register_name} takes a name of letters, digits, _ and -, not {name!r}")
        if self.has_builtins:
            if self.resolve_name(name) in self.builtin_names:
                raise UserError(f"{self.key}={name} is built in. Give {self.register_name} another name")
            if "keras" in sys.modules:
                # The plugin may refer to this Keras, which a change of backend would reload. See `get_active_backend`.
                pkgutil.resolve_name("tfmel.models.kernels")
        self.entries[name] = entry

    def resolve_name(self, name: str) -> str | None:
        """Return the spelling of `name` that a run stores, or None if it is not registered."""
        return name if name in self.entries else None

    def check_name(self, name: str) -> str:
        """Return `resolve_name(name)` for a name that the user gave, or raise `UserError` with the choices."""
        if (resolved := self.resolve_name(name)) is None:
            raise UserError(
                f"Unknown {self.key} {name!r}. Did you mean {find_closest_match(name, self)!r}? If a plugin defines "
                f"it, add --plugin FILE.py or call {self.register_name} first. The choices are {self.format_choices()}"
            )
        return resolved

    def format_choices(self) -> str:
        return ", ".join(self)

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __getitem__(self, name: str) -> Entry:
        """Return the entry of a name in a validated or stored config."""
        if name not in self.entries:
            raise UserError(
                f"The plugin that defines {self.key}={name} is missing. Add --plugin FILE.py, or in Python call "
                f"{self.register_name}({name!r}, ...) first"
            )
        return self.entries[name]


@dataclass(frozen=True)
class Backbone:
    """A registered backbone. `register_backbone` describes the fields."""

    build_spec: Callable[[], Any]  # returns a `models.specs.BackboneSpec`
    weights: str | None
    architecture: str | None
    defaults: Mapping[str, Any]
    max_inherited_stages: int | None
    min_size: int
    mean: Any
    std: Any


class BackboneRegistry(Registry[Backbone]):
    """Also accepts timm's names. One whose tag is not the default's is kept, and selects those weights."""

    def find_by_architecture(self, architecture: str) -> str | None:
        """Return the short name of timm's `architecture`."""
        return next((name for name, entry in self.entries.items() if entry.architecture == architecture), None)

    def resolve_name(self, name: str) -> str | None:
        if name in self.entries:
            return name
        match = TIMM_NAME_PATTERN.fullmatch(name)
        if not match or not (short_name := self.find_by_architecture(match["architecture"])):
            return None
        timm_name = f"{match['architecture']}.{match['tag']}"
        is_default = not match["tag"] or (self.entries[short_name].weights or "").endswith(f"/{timm_name}")
        return short_name if is_default else timm_name

    def format_choices(self) -> str:
        return f"{super().format_choices()}, and their timm names (`tfmel weights --list`)"

    def __getitem__(self, name: str) -> Backbone:
        name = self.resolve_name(name) or name
        if "." in name and (short_name := self.find_by_architecture(name.partition(".")[0])):
            return replace(self.entries[short_name], weights=f"timm/{name}")
        return super().__getitem__(name)


BACKBONES = BackboneRegistry("model", "tfmel.register_backbone", "tfmel.models.families:register_families")
LOSSES: Registry[Any] = Registry("loss", "tfmel.register_loss", "tfmel.training.losses:register_builtin_losses")
AUGMENTATIONS: Registry[Any] = Registry(
    "augment", "tfmel.register_augmentation", "tfmel.augmentation.policies:register_builtin_policies"
)
