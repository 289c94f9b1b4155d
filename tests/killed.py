"""`killed.py INJECTION_POINT SIGNAL ARGUMENTS...` runs tfmel, and sends itself the signal at that point."""

import os
import signal
import sys

from tfmel.cli import main
from tfmel.distribute.devices import load_keras, select_devices

injection_point, signal_name, *arguments = sys.argv[1:]
# Several hosts must join before their devices are opened, which is left to the command.
_ = load_keras("jax") if "--coordinator" in arguments else select_devices().strategy

from tfmel.distribute.monitor import Monitor  # noqa: E402
from tfmel.inference.image_scorer import ImageScorer  # noqa: E402
from tfmel.training.cross_validator import CrossValidator  # noqa: E402 - after the backend is chosen
from tfmel.training.epoch_policy import EpochPolicy  # noqa: E402


def inject_signal(owner, name, condition):
    """Signal just before the first call of `owner.name` for which `condition(calls so far, *arguments)` holds."""
    original, calls = getattr(owner, name), iter(range(10**9))

    def wrapper(*arguments, **keywords):
        if condition(next(calls), *arguments):
            setattr(owner, name, original)
            os.kill(os.getpid(), signal.Signals[signal_name])
        return original(*arguments, **keywords)

    setattr(owner, name, wrapper)


def truncate_checkpoint(_, descriptor):
    if "state" in os.readlink(f"/proc/self/fd/{descriptor}"):  # noqa: PTH115
        os.ftruncate(descriptor, 1000)
        return True
    return False


# With the tests' settings an epoch has 6 dispatches on TensorFlow, and its validation polls 4 times.
INJECTION_POINTS = {
    "second dispatch": (Monitor, "poll_stop", lambda calls, *_: calls == 1),
    "unfreezing": (EpochPolicy, "get_learning_rate", lambda _, policy, progress: not policy.is_frozen(progress)),
    "mid-epoch": (Monitor, "poll_stop", lambda calls, *_: calls == 12),
    "mid-save": (os, "fsync", truncate_checkpoint),
    "validation": (Monitor, "poll_stop", lambda calls, *_: calls == 4),
    "views": (ImageScorer, "plan_views", lambda calls, *_: calls == 2),  # the first call only compiles
    "between folds": (CrossValidator, "train_fold", lambda _, __, split, ___: split.fold == 1),
}
inject_signal(*INJECTION_POINTS[injection_point])
main(arguments)
