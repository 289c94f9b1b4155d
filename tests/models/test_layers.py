"""Stochastic depth, GeM, layer depths, the position embedding and checkpoints' normalisation."""

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from scipy.stats import pmean
from tiny_backbones import register_tiny_backbones

from tfmel.distribute.devices import select_devices
from tfmel.models.resampling import build_bicubic_matrix


@pytest.fixture(scope="module")
def create_network():
    _ = select_devices().strategy
    from tfmel.models.network import Network

    def create(model, **options):
        network = Network(model, 2, **options)
        network.load_weights(network.sample_initial_weights(np.random.default_rng(0)))
        return network

    register_tiny_backbones()
    return create


@pytest.mark.parametrize("side", [3, 9, 37, 50])
def test_build_bicubic_matrix_matches_pillow(side):
    values, matrix = np.random.default_rng(0).normal(size=(37, 37)).astype("float32"), build_bicubic_matrix(37, side)
    expected = Image.fromarray(values).resize((side, side), Image.BICUBIC)
    np.testing.assert_allclose(matrix @ values @ matrix.T, expected, atol=1e-5)


def test_drop_path_skips_whole_branches_and_keeps_their_mean(create_network):
    first, last = (block for block in create_network("test-convnextv2", drop_path=0.25).blocks if block.spec.residual)
    x, seeds = (
        np.tile(np.random.default_rng(0).random((1, 1, 1, 16), "float32"), (4000, 1, 1, 1)),
        np.arange(4000, dtype="int32"),
    )
    branch, dropped = np.asarray(last(x[:1])) - x[:1], np.asarray(last(x, training=True, seeds=seeds)) - x
    is_kept = dropped.any((1, 2, 3))
    assert first.drop_path == 0 and is_kept.mean() == pytest.approx(0.75, abs=0.02)
    np.testing.assert_allclose(dropped[is_kept] - branch / 0.75, 0, atol=1e-5)
    next_block_is_kept = (np.asarray(last(x, training=True, seeds=seeds + 1)) - x).any((1, 2, 3))
    assert abs(np.corrcoef(is_kept, next_block_is_kept)[0, 1]) < 0.06


def test_gem_pooling_is_the_cubic_mean(create_network):
    maps = np.random.default_rng(0).normal(size=(2, 3, 3, 32)).astype("float32")
    expected = pmean(np.maximum(maps, 0).reshape(2, 9, 32), 3, axis=1)
    np.testing.assert_allclose(create_network("tiny", pooling="gem").pool_features(maps), expected, atol=1e-5)


def test_get_layer_depths_counts_transformer_blocks_from_the_head(create_network):
    depths = create_network("test-vit").get_layer_depths()
    keys = "pos_embed", "patch_embed.proj.weight", "blocks.0.attn.qkv.weight", "blocks.0.mlp.fc2.bias", "norm.weight"
    assert [depths[key] for key in keys] == [2, 2, 1, 1, 1] and "head.weight" not in depths


@pytest.mark.parametrize(("tag", "mean"), [("augreg_in21k", None), ("dino", 0.485 * 255)])
def test_read_pytorch_file_takes_the_normalization_of_the_tag(create_network, tmp_path, tag, mean):
    from tfmel.models.pretrained import read_pytorch_file

    save_file({"norm.bias": np.zeros(16, "float32")}, path := tmp_path / f"vit_small_patch16_224.{tag}.safetensors")
    assert read_pytorch_file(path, create_network("test-vit")).get("pixels.mean", [None])[0] == pytest.approx(mean)
