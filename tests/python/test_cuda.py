"""GPU tensors. The driver must be chosen before a process starts, so the test is a program."""

import os
import sys
from pathlib import Path

import pytest

from support import output_of

STANDIN = Path(os.environ.get("BUILD", "build"), "standin")


@pytest.mark.skipif(not STANDIN.exists(), reason="this build has no CUDA module")
def test_gpu_tensors_travel_after_the_work_on_their_streams():
    program = [sys.executable, Path(__file__).with_name("cuda_tensors.py")]
    output_of(program, LD_LIBRARY_PATH=STANDIN, UCX_MODULES="^cuda")
