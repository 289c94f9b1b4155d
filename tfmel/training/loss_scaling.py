"""Dynamic loss scaling for float16 that is correct under a `tf.distribute` strategy."""

import keras

from tfmel.models.kernels import Tensor


class SynchronizedLossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """Skips the update on every replica when the gradients of any replica are not finite.

    Keras checks replica 0 before the gradients are all-reduced, so it applies an overflow from any other replica.
    """

    def check_finite(self, grads: list[Tensor]) -> Tensor:
        """Return a scalar that is true if `grads` are finite on all replicas."""
        finite = super().check_finite(grads)
        if keras.backend.backend() != "tensorflow":
            return finite  # JAX's gradients are already global
        from tfmel.utils.tensorflow_loader import tf

        # NCCL cannot reduce booleans. Without a strategy, the default replica context returns its input.
        overflow_count = tf.distribute.get_replica_context().all_reduce("SUM", tf.cast(~finite, tf.float32))
        return tf.equal(overflow_count, 0)
