"""The leakage filter, which excludes from training every image that is linked to a validation image."""

import numpy as np
import pandas as pd

from tfmel.splits.groups import NO_KEY, find_first_occurrences, find_group_links, merge_group_links


class LeakageFilter:
    """The group links among a table's images.

    Args:
        table: The ids of each image; see `find_group_links`.
        perceptual_hashes: One for each row.
        partitions: The record set of each row. `pack` has searched each for crops and rotations, which is the slow
            part, so those are searched only between record sets.
        packed_groups: A key for each row's group as `pack` found it.
    """

    def __init__(
        self,
        table: pd.DataFrame,
        perceptual_hashes: np.ndarray,
        partitions: np.ndarray,
        packed_groups: np.ndarray | None = None,
    ) -> None:
        self.links = find_group_links(table, perceptual_hashes, partitions)
        self.groups = merge_group_links(*self.links.values(), *([] if packed_groups is None else [packed_groups]))

    def filter_rows(self, training: np.ndarray, validation: np.ndarray) -> tuple[np.ndarray, dict[str, int]]:
        """Return the `training` rows with no link to `validation`, and the count of the rest by first link type."""
        is_linked = np.isin(self.groups[training], self.groups[validation])
        remaining, counts = training[is_linked], {}
        for link_type, keys in self.links.items():
            is_direct = np.isin(keys[remaining], keys[validation]) & (keys[remaining] != NO_KEY)
            counts[link_type], remaining = int(is_direct.sum()), remaining[~is_direct]
        # A chain is an indirect link, such as a second image of a lesion whose first duplicates a validation image.
        return training[~is_linked], counts | {"chain": len(remaining)}

    def find_first_duplicates(self) -> np.ndarray:
        """Return, for each row, the first row with the same name or content."""
        return find_first_occurrences(merge_group_links(self.links["name"], self.links["content"]))


def format_link_counts(left_out: dict[str, int]) -> str:
    """Format the counts of `left_out` as '3 by name, 0 by patient, ...'."""
    return ", ".join(f"{count:,} by {link_type}" for link_type, count in left_out.items())
