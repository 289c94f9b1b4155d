"""Choosing what runs a run's networks: ONNX Runtime on a CPU where it is installed, and otherwise Keras."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from tfmel.artifacts.fold import FoldManifest
from tfmel.artifacts.run import RunDirectory
from tfmel.distribute.devices import DeviceSelection, DeviceStrategy, count_virtual_cpus, select_devices
from tfmel.inference.graphs.network import has_keras_backbone
from tfmel.inference.host_engine import HostEngine, NetworkFunction, compute_batch_size, hide_progress
from tfmel.inference.runtimes import load_onnx_fold
from tfmel.inference.scorers import Engine, NetworkScorer
from tfmel.records.locations import ImageLocations
from tfmel.utils.logs import logger
from tfmel.utils.progress import track_progress

if TYPE_CHECKING:
    from tfmel.inference.fold_ensemble import FoldEnsemble

DeviceSelector = Callable[[], DeviceSelection]  # called only by a model that needs a backend


@dataclass(frozen=True)
class EngineOptions:
    """Where and how networks run."""

    device_selector: DeviceSelector
    prefer_onnx: bool = False  # the user named no backend
    is_resident: bool = False  # the engine stays loaded, and takes images in memory

    @classmethod
    def from_flags(cls, device: str, backend: str, is_resident: bool = False) -> "EngineOptions":
        """Return the options for `--device` and `--backend`."""
        return cls(cache(lambda: select_devices(device, backend)), backend == "auto", is_resident)


@dataclass(frozen=True)
class PipelineEngine:
    """Streams stored images through the input pipeline, over all devices, with one fold loaded at a time."""

    network: NetworkScorer
    manifest: FoldManifest
    strategy: DeviceStrategy

    def create_ensemble(self, images: ImageLocations, metadata: np.ndarray | None) -> "FoldEnsemble":
        # Imported late, because Keras fixes its backend at import.
        from tfmel.inference.fold_ensemble import FoldEnsemble

        return FoldEnsemble(self.network, self.manifest, images, metadata, self.strategy)

    def score_folds(self, images: ImageLocations, metadata: np.ndarray | None) -> np.ndarray:
        return self.create_ensemble(images, metadata).score_folds()

    def embed(self, images: ImageLocations, fold: int) -> np.ndarray:
        return self.create_ensemble(images, self.network.build_missing_metadata(len(images))).embed(fold)


def read_fold_weights(network: NetworkScorer, fold: int) -> dict[str, np.ndarray]:
    return RunDirectory(network.directory).get_fold(fold).read_best_weights()


def can_use_onnx(manifest: FoldManifest, selection: DeviceSelection) -> bool:
    """Return whether ONNX Runtime is installed, and gives the scores that Keras would on `selection`."""
    return (
        selection.hardware == "cpu"
        and count_virtual_cpus() == 1
        and manifest.config.predict_precision in ("auto", "float32")
        and all(map(find_spec, ("onnx", "onnxruntime")))
        and not has_keras_backbone(manifest.config)
    )


def load_fold_in_onnx(network: NetworkScorer, manifest: FoldManifest, fold: int) -> NetworkFunction:
    """Build the graph of `fold` from its weights. That takes about as long as reading them, so nothing is cached."""
    from tfmel.inference.graphs.onnx_models import build_fold_model

    model = build_fold_model(network, manifest.config, read_fold_weights(network, fold))
    return load_onnx_fold(model.SerializeToString())


def create_keras_loader(
    network: NetworkScorer, manifest: FoldManifest, strategy: DeviceStrategy
) -> Callable[[int], NetworkFunction]:
    """Return a function that loads a fold of `network` into one shared Keras network."""
    from tfmel.inference.keras_network import KerasNetwork

    batch_size = network.views.count
    if strategy.hardware == "cpu":  # a divisor, so that one image's views need no padding
        limit = compute_batch_size(network.size)
        batch_size = max(size for size in range(1, limit + 1) if batch_size % size == 0)
    model = KerasNetwork(manifest, strategy, batch_size)
    return lambda fold: partial(model.score, model.upload_weights(read_fold_weights(network, fold)))


def create_engine(network: NetworkScorer, manifest: FoldManifest, options: EngineOptions) -> Engine:
    """Return the engine for `network`, whose folds have the config of `manifest`."""
    selection = options.device_selector()
    if options.prefer_onnx and can_use_onnx(manifest, selection):
        logger.info(f"{selection.note}Using ONNX Runtime on the CPU")
        tracker = hide_progress if options.is_resident else track_progress
        return HostEngine(network, partial(load_fold_in_onnx, network, manifest), tracker)
    if options.is_resident:
        loader = create_keras_loader(network, manifest, selection.strategy)
        return HostEngine(network, loader, batch_size=network.views.count)
    return PipelineEngine(network, manifest, selection.strategy)
