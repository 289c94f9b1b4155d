"""Reading a flat YAML mapping, in time and memory that are linear in the file's size."""

from pathlib import Path
from typing import Any, cast

import yaml

from tfmel.utils.errors import UserError

MAX_DEPTH = 2  # a mapping whose values are scalars or lists of scalars


def check_flat(content: bytes) -> None:
    """Raise `YAMLError` if `content` nests collections or expands aliases into them. Constructs no object."""
    depth, collection_anchors = 0, set()
    for event in yaml.parse(content, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
            collection_anchors.add(event.anchor)
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        is_nested_alias = isinstance(event, yaml.AliasEvent) and (depth > 1 or event.anchor in collection_anchors)
        if depth > MAX_DEPTH or is_nested_alias:
            problem = f"nested {'alias' if is_nested_alias else 'value'}; give each key a scalar or a list of scalars"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=cast(yaml.Mark, event.start_mark))


def read_config_values(path: Path) -> dict[str, Any]:
    """Return the mapping in the YAML file at `path`. Raises `UserError` if it is invalid or nested."""
    content = path.read_bytes()
    try:
        check_flat(content)
        values = yaml.safe_load(content) or {}
    except (yaml.YAMLError, ValueError) as error:  # the constructors of dates and integers raise ValueError
        raise UserError(f"{path} is not a valid YAML config: {' '.join(str(error).split())}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold `key: value` lines")
    return values
