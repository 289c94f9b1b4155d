"""What a pass over batches reports to, and asks whether to stop."""

from collections.abc import Callable
from dataclasses import dataclass

from tfmel.distribute.hosts import HostGroup

# Hosts must stop at the same step, and agreeing on it stalls them, so they do not vote at every step.
STEPS_BETWEEN_VOTES = 8


@dataclass
class Monitor:
    """Counts the steps of one pass, and decides with the other hosts when it ends early."""

    hosts: HostGroup
    should_stop: Callable[[], bool] | None = None
    on_steps: Callable[[int], object] | None = None
    step_count: int = 0
    diverged: bool = False
    stopped: bool = False
    next_vote: int = 0

    def poll_stop(self) -> bool:
        """Return whether the dispatch that is about to start is the last one."""
        if self.hosts.count == 1 or self.step_count >= self.next_vote:
            self.stopped = self.hosts.reduce_any(self.diverged or (self.should_stop is not None and self.should_stop()))
            self.next_vote = self.step_count + STEPS_BETWEEN_VOTES
        return self.stopped

    def record_steps(self, step_count: int) -> None:
        """Count `step_count` dispatched steps."""
        self.step_count += step_count
        if self.on_steps is not None:
            self.on_steps(step_count)
