from pathlib import Path

import pytest
from helpers import start_python, wait_for_output


def test_jax_float16_on_two_devices_skips_overflows_and_resumes_exactly(records):
    pytest.importorskip("jax")
    wait_for_output(start_python(Path(__file__).with_name("jax_float16_job.py"), records, TFMEL_CPU_DEVICES=2))
