"""Loading timm's files. tests/oracle compares the results with timm itself."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import tfmel
from tfmel.artifacts.run import RunDirectory
from tfmel.config.loading import get_default_weights
from tfmel.distribute.devices import select_devices
from tfmel.models.hub import convert_with_pytorch, find_local_weights, get_weights_file_name


@pytest.fixture(scope="module")
def network():
    _ = select_devices().strategy
    from tfmel.models.network import Network

    return Network


def save_in_timm_layout(weights, path):
    def convert_layout(key, value):
        if value.ndim == 4:
            return value.transpose((2, 3, 0, 1) if "conv_dw" in key else (3, 2, 0, 1))
        return value.T[..., None, None] if ".se." in key and value.ndim == 2 else value.T

    save_file(
        {
            key: np.ascontiguousarray(convert_layout(key, value))
            for key, value in weights.items()
            if "pixels" not in key
        },
        path,
    )
    return path


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        ("efficientnet-b0", 5_288_548),
        ("efficientnet-b2", 9_109_994),
        ("resnet18", 11_689_512),
        ("efficientnetv2-s", 21_458_488),
        ("alexnet", 61_100_840),
    ],  # as timm and torchvision count them
)
def test_models_have_the_published_sizes(network, model, parameters):
    assert sum(np.prod(weight.shape) for weight in network(model, 1000).trainable_weights) == parameters


@pytest.mark.parametrize(("model", "size"), [("tiny", 64), ("tiny", 61)])
def test_compute_cell_centres_matches_the_receptive_fields(network, model, size):
    from tfmel.inference.gradcam import compute_cell_centres

    model_instance = network(model, 2)
    weights = {
        key: np.abs(value) for key, value in model_instance.sample_initial_weights(np.random.default_rng(0)).items()
    }
    model_instance.load_weights(
        {key: value * (".se." not in key and key != "pixels.mean") for key, value in weights.items()}
    )
    # Each image lights one column, which shows in exactly the cells that can see it.
    columns = np.arange(0, size, size // 50)
    pixels = np.zeros((len(columns), size, size, 3), "uint8")
    pixels[np.arange(len(columns)), :, columns] = 255
    is_active = np.asarray(model_instance.compute_feature_maps(pixels, False, "float32")).any((1, 3))
    centres, middle = compute_cell_centres(model_instance, size), is_active.shape[1] // 2
    assert len(centres) == is_active.shape[1]
    assert columns[is_active[:, middle]].mean() == pytest.approx(centres[middle], abs=size // 50 / 2)


def test_train_accepts_a_moved_weights_file_and_rejects_a_changed_one(network, records, tmp_path):
    weights = network("tiny", 1000).sample_initial_weights(np.random.default_rng(5))
    path = save_in_timm_layout(weights, tmp_path / "tiny.safetensors")
    settings = {"config": "demo", "fold": 0, "epochs": 1, "freeze_epochs": 1}
    tfmel.train(records, tmp_path / "run", weights=path, **settings)
    train_members = RunDirectory(tmp_path / "run").get_fold(0).read_best_weights()
    assert all(np.array_equal(train_members[key], weights[key]) for key in weights if "conv" in key)

    mean_update = path.rename(tmp_path / "moved.safetensors")
    assert tfmel.train(records, tmp_path / "run", weights=mean_update, **settings)["folds_held"] == [0]
    save_in_timm_layout({key: 2 * value for key, value in weights.items()}, path)
    with pytest.raises(tfmel.UserError, match="has changed"):
        tfmel.train(records, tmp_path / "run", weights=path, **settings | {"fold": 1})


def test_read_pretrained_rejects_another_architecture(network, tmp_path):
    from tfmel.models.pretrained import read_pretrained

    b0, b1 = network("efficientnet-b0", 2), network("efficientnet-b1", 2)
    for source_network, target_network in ((b0, b1), (b1, b0)):
        path = save_in_timm_layout(
            source_network.sample_initial_weights(np.random.default_rng(0)), tmp_path / "a.safetensors"
        )
        with pytest.raises(tfmel.UserError, match="is not a file for efficientnet"):
            read_pretrained(path, target_network)


@pytest.mark.parametrize("name", ["timm/efficientnet_b0.ra_in1k", "tf_efficientnet_b0.ap_in1k", "resnet18.a1_in1k"])
def test_hub_models_with_other_padding_or_scaling_are_refused(name):
    with pytest.raises(tfmel.UserError, match="do not suit"):
        find_local_weights(name, "efficientnet-b0")


def test_train_explains_how_to_supply_unavailable_weights(records, tmp_path):
    from helpers import run_command

    flags = ("--records", records, "--out", tmp_path / "run")
    output = run_command("train", *flags, status=2, HF_HOME=tmp_path / "no cache")
    assert "tfmel weights efficientnet-b2" in output and "weights=none" in output
    assert not (tmp_path / "run").exists()


def test_fetched_weights_are_found_once_attached(tmp_path, monkeypatch):
    (download := tmp_path / "download").write_bytes(b"weights")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: str(download))
    name = get_default_weights("efficientnet-b3")
    assert find_local_weights(name, "efficientnet-b3") is None
    (path,) = tfmel.weights("efficientnet-b3", tmp_path / "input/datasets/someone/weights")
    monkeypatch.setenv("TFMEL_INPUT", str(tmp_path / "input"))
    assert (
        find_local_weights(name, "efficientnet-b3") == find_local_weights(str(path.parent), "efficientnet-b3") == path
    )
    assert path.name == get_weights_file_name(name) and path.read_bytes() == b"weights"


def test_convert_with_pytorch_works_without_a_writable_cache(tmp_path, monkeypatch):
    (tmp_path / "home").touch()  # a file, since permissions do not restrict root
    (tmp_path / "model.pth").write_bytes(b"state")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(
        "tfmel.models.hub.CONVERSION_SCRIPT", "import shutil, sys; shutil.copy(sys.argv[2], sys.argv[1])"
    )
    assert convert_with_pytorch(tmp_path / "model.pth").read_bytes() == b"state"
