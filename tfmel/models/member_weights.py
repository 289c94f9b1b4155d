"""The names of an ensemble's weights. Imports no framework."""

from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from typing import Any


def get_member_prefix(index: int) -> str:
    """Return the prefix of member `index`'s weight names. Member 0 has none, like a single network."""
    return f"member{index}." if index else ""


def merge_member_weights(members: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Combine the weights of `members` into one mapping."""
    return {
        get_member_prefix(index) + key: value for index, weights in enumerate(members) for key, value in weights.items()
    }


def split_member_weights(weights: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The inverse of `merge_member_weights`."""
    keys = [key for key in weights if not key.startswith("member")]
    indices = takewhile(lambda index: get_member_prefix(index) + keys[0] in weights, count())
    return [{key: weights[get_member_prefix(index) + key] for key in keys} for index in indices]
