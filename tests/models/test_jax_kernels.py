from pathlib import Path

import pytest
from helpers import start_python, wait_for_output


def test_jax_kernels_match_the_portable_kernels():
    pytest.importorskip("jax")
    wait_for_output(start_python(Path(__file__).with_name("compare_jax_kernels.py")))
