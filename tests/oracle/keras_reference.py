"""Saves EfficientNets of `keras.applications` and of the `efficientnet` package, with their logits."""

import sys
from pathlib import Path

import h5py
import keras
import numpy as np
from PIL import Image

output_directory, rng = Path(sys.argv[1]), np.random.default_rng(0)
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
coarse = rng.integers(0, 256, (8, 9, 9, 3), "uint8")
pixels = np.stack([Image.fromarray(each).resize((75, 75), Image.BICUBIC) for each in coarse])
SHAPE = {"weights": None, "input_shape": pixels.shape[1:]}


def calibrate_batch_norm(model, inputs):
    """Fit the batch-norm statistics to the random weights, so that activations neither vanish nor explode."""
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
            layer.gamma.assign(rng.uniform(0.2, 0.6, layer.gamma.shape))
            layer.beta.assign(rng.normal(0, 0.3, layer.beta.shape))
    model(inputs, training=True)
    model.layers[-1].activation = keras.activations.linear
    return model


def save_as_keras_2(model, path, outer=""):
    """Keras 2 gave each layer a group, or each inner model, and ended the variables' names with `:0`."""
    with h5py.File(path, "w") as file:
        for layer in model.layers:
            for weight in layer.weights:
                name = "depthwise_kernel" if "dwconv" in layer.name else weight.name
                file[f"{outer or layer.name}/{layer.name}/{name}:0"] = weight.numpy()


def save_logits(model, inputs, name):
    np.savez(output_directory / f"{name}.npz", pixels=pixels, logits=np.asarray(model(inputs)))


def save_package_models():
    import efficientnet.tfkeras as package

    inputs = package.preprocess_input(pixels.astype("float32"))
    model = calibrate_batch_norm(package.EfficientNetB1(drop_connect_rate=0, **SHAPE), inputs)
    save_as_keras_2(model, output_directory / "efficientnet-b1@package.h5", outer="efficientnet-b1")
    save_logits(model, inputs, "efficientnet-b1@package")


def save_application_models():
    # Asked for ImageNet's weights, Keras builds another graph. The file that it would download is made here.
    large = np.stack([Image.fromarray(each).resize((224, 224), Image.BICUBIC) for each in coarse])
    plain = keras.applications.EfficientNetB0(weights=None)
    normalisation = next(layer for layer in plain.layers if isinstance(layer, keras.layers.Normalization))
    normalisation.set_weights([MEAN, STD, np.array(0)])
    normalisation.finalize_state()
    calibrate_batch_norm(plain, (MEAN + (large / 255 - MEAN) / np.sqrt(STD)) * 255).save(
        path := output_directory / "efficientnet-b0@imagenet.h5"
    )
    sys.modules["keras.src.applications.efficientnet"].file_utils.get_file = lambda *_, **__: str(path)
    official = keras.applications.EfficientNetB0(weights="imagenet", classifier_activation=None)
    official.get_layer(index=2).finalize_state()
    np.savez(path.with_suffix(".npz"), pixels=large, logits=np.asarray(official(large)))

    for name, model in {
        "efficientnet-b2": keras.applications.EfficientNetB2,
        "efficientnetv2-s": keras.applications.EfficientNetV2S,
    }.items():
        calibrate_batch_norm(built := model(**SHAPE), pixels).save_weights(
            output_directory / f"{name}@keras3.weights.h5"
        )
        save_logits(built, pixels, f"{name}@keras3")


save_application_models()
save_package_models()
