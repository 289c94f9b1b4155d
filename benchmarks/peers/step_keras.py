"""Speed of keras.applications' EfficientNet: step_keras.py MODEL SIZE BATCH POLICY JIT [TWEAK...]

Tweaks probe the headroom over stock Keras: 'bn' (one-pass statistics), 'fused' (TensorFlow's
fused batch norm kernel), 'dw' (depthwise convolution as shifted multiply-adds), 'infer' (time inference too).
"""

import sys
import time

import keras
import numpy as np
from keras import ops

name, size, batch, policy, jit = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4], sys.argv[5] == "1"
tweaks = sys.argv[6:]
keras.mixed_precision.set_global_policy(policy)
backend = keras.backend.backend()
if backend == "jax":
    import jax
gpu = backend == "jax" and jax.default_backend() == "gpu"

if "bn" in tweaks:

    def bn(self, x, training=None, mask=None):
        def affine(x, mean, var, g, b):
            s = g * ops.rsqrt(var + self.epsilon)
            return ops.cast(ops.cast(x, "float32") * s + (b - mean * s), x.dtype)

        g, b = self.gamma.value, self.beta.value
        if not training:
            return affine(x, self.moving_mean.value, self.moving_variance.value, g, b)

        def norm(x, g, b):
            f = ops.cast(x, "float32")
            mean = ops.mean(f, (0, 1, 2))
            var = ops.maximum(ops.mean(f * f, (0, 1, 2)) - mean * mean, 0)
            return affine(x, mean, var, g, b), mean, var

        y, mean, var = norm(x, g, b)
        self.moving_mean.assign(self.moving_mean.value * 0.9 + mean * 0.1)
        self.moving_variance.assign(self.moving_variance.value * 0.9 + var * 0.1)
        return y

    keras.layers.BatchNormalization.call = bn

if "fused" in tweaks:
    import tensorflow as tf

    def fused(self, x, training=None, mask=None):
        stats = () if training else (self.moving_mean.value, self.moving_variance.value)
        y, mean, var = tf.compat.v1.nn.fused_batch_norm(
            x, self.gamma.value, self.beta.value, *stats, epsilon=self.epsilon, is_training=bool(training)
        )
        if training:
            self.moving_mean.assign(self.moving_mean.value * 0.9 + mean * 0.1)
            self.moving_variance.assign(self.moving_variance.value * 0.9 + var * 0.1)
        return y

    keras.layers.BatchNormalization.call = fused

if "dw" in tweaks:

    def dw(self, x):
        k, s = self.kernel_size[0], self.strides[0]
        if self.padding == "same":
            x = ops.pad(x, [(0, 0), (k // 2, k // 2), (k // 2, k // 2), (0, 0)])
        h, w = (x.shape[1] - k) // s + 1, (x.shape[2] - k) // s + 1
        kernel = ops.cast(self.kernel, "float32")
        out = sum(
            ops.cast(x[:, i : i + (h - 1) * s + 1 : s, j : j + (w - 1) * s + 1 : s], "float32") * kernel[i, j, :, 0]
            for i in range(k)
            for j in range(k)
        )
        return ops.cast(out, x.dtype)

    keras.layers.DepthwiseConv2D.call = dw

body = getattr(keras.applications, f"EfficientNet{name.upper()}")(
    include_top=False, weights=None, input_shape=(size, size, 3), pooling="avg"
)
net = keras.Model(body.input, keras.layers.Dense(1, dtype="float32")(body.output))
net.compile(keras.optimizers.Adam(1e-3), keras.losses.BinaryCrossentropy(from_logits=True), jit_compile=jit)
x = np.random.randint(0, 256, (batch, size, size, 3)).astype("float32")
y = np.random.randint(0, 2, (batch, 1)).astype("float32")
steps = 20 if gpu else 3

if backend == "jax":
    net._symbolic_build(data_batch=(x, y))
    net.make_train_function()
    state = net._get_jax_state(
        trainable_variables=True,
        non_trainable_variables=True,
        optimizer_variables=True,
        metrics_variables=True,
        purge_model_variables=False,
    )
    params = jax.tree.map(lambda a: a + 0, state[:2])
    data = jax.device_put((x, y))

    def train():
        global state
        logs, state = net.train_function(state, iter([data]))
        return logs["loss"]

    forward = jax.jit(lambda p, x: net.stateless_call(*p, x, training=False)[0])
    infer, wait = lambda: forward(params, data[0]), jax.block_until_ready
else:
    train, infer, wait = lambda: net.train_on_batch(x, y), lambda: net.predict_on_batch(x), lambda _: None


def rate(fn):
    t0 = time.time()
    for _ in range(3 if gpu else 1):
        wait(fn())
    warm, runs = time.time() - t0, []
    for _ in range(3):
        t0 = time.time()
        for _ in range(steps):
            out = fn()
        wait(out)
        runs.append(steps * batch / (time.time() - t0))
    return f"{sorted(runs)[1]:.1f} img/s (warm-up {warm:.0f} s)"


tag = f"keras/{backend} {policy} jit={jit} {tweaks} {name}@{size}"
print(f"{tag} train {rate(train)}", flush=True)
if "infer" in tweaks:
    print(f"{tag} infer {rate(infer)}", flush=True)
