"""XLA programs that compile in the background, in parallel with each other and with decoding."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

COMPILER_THREADS = ThreadPoolExecutor(thread_name_prefix="tfmel-compile")


class Program:
    """A jitted function, compiled once for each signature of shapes and dtypes.

    Args:
        function: Takes and returns trees of arrays.
        compiler_options: XLA's options for this program alone.
        **jit_options: Passed to `jax.jit`.
    """

    def __init__(
        self, function: Callable[..., Any], compiler_options: Mapping[str, Any] | None = None, **jit_options: Any
    ) -> None:
        self.jitted = jax.jit(function, **jit_options)
        self.compiler_options = dict(compiler_options or {})
        self.executables: dict[Any, Future[Any]] = {}

    def precompile(self, *arguments: Any) -> Future[Any]:
        """Trace now and compile in another thread. `arguments` may be `jax.ShapeDtypeStruct`s."""
        leaves, structure = jax.tree.flatten(arguments)
        signature = structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        if signature not in self.executables:
            lowered = self.jitted.lower(*arguments)
            self.executables[signature] = COMPILER_THREADS.submit(lowered.compile, self.compiler_options)
        return self.executables[signature]

    def __call__(self, *arguments: Any) -> Any:
        return self.precompile(*arguments).result()(*arguments)
