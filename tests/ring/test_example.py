"""The torchrun example trains as one rank does."""

import os
import subprocess
import sys

import numpy as np
import pytest
from backends import need
from ring.worlds import free_port, loopback
from scripts import ROOT

pytestmark = pytest.mark.slow


def test_two_ranks_follow_one():
    need("torch")
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-port {free_port()}".split()
    launch += ["--master-addr", "127.0.0.1"]
    result = subprocess.run(
        [sys.executable, *launch, ROOT / "examples" / "ring.py", "--tokens-per-rank", "64"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback(), "NCCL_SOCKET_IFNAME": loopback()},
        capture_output=True,
        text=True,
        timeout=400,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    _, ring, alone = np.loadtxt(result.stdout.splitlines()[-5:]).T
    np.testing.assert_allclose(ring, alone, atol=1e-4)
    assert ring[-1] < ring[0] / 2
