"""Plans, and the batches that each pipeline builds from them."""

import io
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import generate_image
from PIL import Image

import tfmel
from tfmel.augmentation.policies import AugmentationPolicy
from tfmel.config.loading import load_config
from tfmel.distribute.devices import DeviceStrategy, select_devices
from tfmel.distribute.pipeline_selection import create_pipeline
from tfmel.pipeline.decoding import decode_image
from tfmel.pipeline.mixing import MixingPlan, sample_mixup
from tfmel.pipeline.plans import plan_scoring, plan_training
from tfmel.pipeline.tf_data import TfDataPipeline, tf
from tfmel.records.locations import UNFRAMED, ImageLocations
from tfmel.splits.indexing import open_records

UNIFORM = AugmentationPolicy("uniform")


@pytest.fixture(scope="module")
def images(records):
    _ = select_devices().strategy
    return open_records(records).images


def collect_inputs(batches):
    """Concatenate a tf.data dataset's batches, or the valid steps of JAX chunks."""
    if hasattr(batches, "as_numpy_iterator"):
        parts = [inputs | dict(zip(["targets"], rest, strict=False)) for inputs, *rest in batches.as_numpy_iterator()]
    else:
        parts = [{name: np.concatenate(np.array(x)[:count]) for name, x in inputs.items()} for inputs, count in batches]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def plan_all_techniques(batch_size=16):
    rng = np.random.default_rng(0)
    rows, seeds = rng.integers(165, size=80), rng.integers(2**62, size=(80, 2))
    return plan_training(
        rows,
        rng.random((80, 2), "float32"),
        seeds,
        batch_size,
        AugmentationPolicy("crop", hair=0.5, frame=0.5),
        metadata=rng.random((165, 3), "float32"),
        dropout=True,
        smote=MixingPlan(rng.integers(165, size=80), rng.random(80, "float32") * (rows % 2).astype("float32")),
        mixup=sample_mixup(80, batch_size, 0.4, rng),
    )


def test_epoch_plan_depends_on_seed_and_epoch_and_holds_only_training_rows(records, images):
    from tfmel.splits.pool import ImagePool
    from tfmel.training.epoch_sampler import EpochSampler

    def build_pixels(seed, epoch, first_step=0):
        pool = ImagePool(open_records(records), [], load_config("demo", {"seed": seed}))
        plan = EpochSampler(pool, pool.create_split(1), 16).plan_epoch(epoch).select_steps(first_step)
        pixels = collect_inputs(TfDataPipeline(pool.images, 32).build_batches(plan))["pixels"]
        assert pixels.dtype == np.uint8 and set(pool.table.fold[plan.columns["rows"]]) == {0, 2}
        return pixels

    first = build_pixels(1, 0)
    assert np.array_equal(first, build_pixels(1, 0)) and np.array_equal(first[32:], build_pixels(1, 0, first_step=2))
    for other in (build_pixels(1, 1), build_pixels(2, 0)):
        assert not {image.tobytes() for image in first} & {image.tobytes() for image in other}


@pytest.mark.parametrize(("count", "views", "hosts"), [(1, 1, 1), (16, 1, 1), (17, 3, 1), (13, 5, 2), (1, 1, 2)])
def test_plan_scoring_pads_to_one_shape_and_loses_no_view(images, count, views, hosts):
    plans = [plan_scoring(np.arange(count), 16, views).select_shard(host, hosts) for host in range(hosts)]
    shards = [collect_inputs(TfDataPipeline(images, 32).build_batches(plan))["slots"] for plan in plans]
    assert {len(slots) for slots in shards} == {-(-count * views // 16) * 16 // hosts}
    assert sorted(slot for slots in shards for slot in slots if slot >= 0) == list(range(count * views))


def test_random_views_differ_and_depend_only_on_the_image(images):
    from tfmel.inference.image_scorer import ImageScorer

    pipeline = TfDataPipeline(images, 32)
    scorer = ImageScorer(load_config("demo", {"tta": 6}), None, pipeline, 16)
    alone, among_others = (
        collect_inputs(pipeline.build_batches(scorer.plan_views(np.array(rows), 3)))["pixels"]
        for rows in ([9], [2, 4, 9])
    )
    assert len({view.tobytes() for view in alone[:6]}) == 6
    assert np.array_equal(alone[:6], among_others[12:18])


def test_select_shard_splits_each_training_batch(images):
    plan, pipeline = plan_all_techniques(), TfDataPipeline(images, 32)
    whole, *halves = (
        collect_inputs(pipeline.build_batches(each))["pixels"].reshape(5, -1)
        for each in (plan, plan.select_shard(0, 2), plan.select_shard(1, 2))
    )
    assert np.array_equal(whole, np.concatenate(halves, axis=1))


def test_deferred_augmentation_gives_the_pixels_of_the_host(images):
    from tfmel.pipeline.tf_data import compile_with_xla, xp
    from tfmel.pipeline.transforms import transform_batch

    seeds = np.random.default_rng(0).integers(2**62, size=(32, 2))
    plan = plan_training(np.arange(32), np.arange(32), seeds, 32, UNIFORM)
    host, deferred = (collect_inputs(TfDataPipeline(images, 32, defer).build_batches(plan)) for defer in (False, True))
    assert np.array_equal(deferred["pixels"], [decode_image(images.read(row), 32) for row in range(32)])
    transform = compile_with_xla(lambda batch: transform_batch(xp, UNIFORM, batch))
    assert np.array_equal(transform(deferred)["pixels"], host["pixels"])


def test_tf_data_runs_no_python_and_decodes_each_image_once(images):
    pipeline, plan = TfDataPipeline(images, 32), plan_scoring(np.arange(3), 8, 8)
    graph = tf.compat.v1.GraphDef.FromString(pipeline.build_batches(plan)._as_serialized_graph().numpy())
    functions = [{node.op for node in function.node_def} for function in graph.library.function]
    assert not any("PyFunc" in op for ops in functions for op in ops)
    assert ["DatasetToSingleElement" in ops for ops in functions if "DecodeJpeg" in ops] == [True]

    load_image, call_count = pipeline.load_image, tf.Variable(0)
    pipeline.load_image = lambda span: (call_count.assign_add(1, use_locking=True), load_image(span))[1]
    assert len(collect_inputs(pipeline.build_batches(plan))["pixels"]) == 24 and call_count == 3


@pytest.mark.parametrize(("width", "height", "size"), [(64, 64, 32), (48, 48, 80), (90, 61, 40), (33, 50, 33)])
def test_decode_image_resizes_as_tf_data_does(width, height, size, tmp_path):
    generate_image(0, 96).resize((width, height)).save(encoded := io.BytesIO(), "JPEG")
    (tmp_path / "image").write_bytes(encoded.getvalue())
    images = ImageLocations.from_spans([tmp_path / "image"], [(0, 0, len(encoded.getvalue()), UNFRAMED)])
    (expected,) = TfDataPipeline(images, size).decode_rows(np.zeros(1, int))
    difference = np.abs(decode_image(encoded.getvalue(), size) - expected.numpy().astype(int))
    assert difference.max() <= 1 and difference.mean() < 0.01


@pytest.mark.parametrize("settings", [{"resident": True}, {"resident": False}, {"augment_on": "host"}], ids=str)
def test_jax_pipelines_build_the_batches_of_tf_data(images, settings, monkeypatch):
    pytest.importorskip("jax")
    monkeypatch.setattr("tfmel.pipeline.image_store.BLOCK_BYTES", 50 * 32 * 32 * 3)  # 165 images in 4 blocks
    pipeline = create_pipeline(images, load_config("demo", settings), DeviceStrategy("cpu", "jax"), 32, 16, 1)
    for plan in (plan_all_techniques(), plan_scoring(np.arange(165), 16, 3)):
        actual, expected = (collect_inputs(each.build_batches(plan)) for each in (pipeline, TfDataPipeline(images, 32)))
        shapes = pipeline.precompile(plan)
        assert actual.keys() == expected.keys() == shapes.keys()
        assert all((shapes[name].shape[2:], shapes[name].dtype) == (x.shape[1:], x.dtype) for name, x in actual.items())
        difference = np.abs(actual.pop("pixels") - expected.pop("pixels").astype(int))
        assert difference.max() <= 1 and difference.mean() < 0.01
        np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize(
    ("hardware", "gigabytes", "devices", "settings", "expected"),
    [
        ("gpu", 60, 1, {}, "ResidentPipeline"),
        ("gpu", 11, 1, {}, "JaxPipeline"),
        ("gpu", 11, 2, {}, "ResidentPipeline"),
        ("gpu", 60, 1, {"resident": False}, "JaxPipeline"),
        ("tpu", 16, 8, {"augment": "crop"}, "ResidentPipeline"),
        ("tpu", 16, 8, {"augment": "uniform"}, "HostAugmentedPipeline"),
    ],
)
def test_create_pipeline_is_resident_when_the_contest_fits(
    images, hardware, gigabytes, devices, settings, expected, monkeypatch
):
    pytest.importorskip("jax")
    mesh = SimpleNamespace(device_count=devices, get_memory_limit=lambda: gigabytes * 1e9)
    monkeypatch.setattr("tfmel.pipeline.device_mesh.DeviceMesh", lambda _: mesh)
    strategy = replace(DeviceStrategy(hardware, "jax"), replicas=devices, default_precision="float16")
    contest = images[np.zeros(43_674, int)]
    pipeline = create_pipeline(contest, load_config("demo", settings), strategy, 256, 32, 9_000_000)
    assert type(pipeline).__name__ == expected
    if expected == "ResidentPipeline" and not settings and gigabytes < 60:
        pipeline = create_pipeline(contest, load_config("demo"), strategy, 256, 32, 9_000_000, weight_count=118_000_000)
        assert not pipeline.is_resident


def test_preview_draws_the_image_then_different_augmentations(records, tmp_path):
    sheet = np.asarray(Image.open(tfmel.preview(records, tmp_path / "sheet.png", rows=2, columns=4)))
    assert sheet.shape == (364, 660, 3)
    assert len({sheet[20:180, 4 + 164 * column :][:, :160].tobytes() for column in range(4)}) == 4
