"""The libraries that start workers, with all of them in one budget under a kernel limit."""

import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from distributed import Client, LocalCluster

from support import (
    CAPPED,
    EBBTIDE,
    TIMEOUT_SECONDS,
    Outcome,
    read_stats,
    require_kernel_limit,
    started,
    wait_until,
)
from support.parity import CASES, assert_like_stock, assert_paged, run_within

BIN = Path(sys.executable).parent


@pytest.mark.parametrize(
    "method", ["fork", "spawn", pytest.param("forkserver", marks=pytest.mark.long)]
)
def test_a_multiprocessing_pool(method):
    outcome = assert_like_stock(256, CASES / "workers_multiprocessing.py", method)
    assert outcome.stats["processes"] >= 4


def test_joblib_with_an_argument_larger_than_the_budget():
    assert assert_like_stock(256, CASES / "workers_joblib.py").stats["processes"] >= 3


def test_a_data_loader_with_workers():
    assert assert_like_stock(448, CASES / "workers_dataloader.py").stats["processes"] >= 5


def test_torchrun_with_two_ranks():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    outcome = run_within(
        768,
        *("--", BIN / "torchrun", "--nproc-per-node=2"),
        *("--master-addr=127.0.0.1", f"--master-port={port}", CASES / "workers_torchrun.py"),
        env={"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert outcome.stdout == "2 ranks agree\n"


def test_dask_workers_each_run_a_task_larger_than_their_budget(tmp_path):
    count = 48 << 20  # 384 MiB

    def total_of_multiples(factor):
        numbers = np.arange(count)
        numbers *= factor
        return int(numbers.sum())

    require_kernel_limit()
    stats_paths = [tmp_path / "first.json", tmp_path / "second.json"]
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(
            LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0")
        )
        client = stack.enter_context(Client(cluster))
        worker = [BIN / "dask", "worker", cluster.scheduler_address, "--host=127.0.0.1"]
        worker += ["--nthreads=1", "--memory-limit=0", "--no-dashboard"]
        worker += ["--dashboard-address=127.0.0.1:0", f"--local-directory={tmp_path}"]
        launchers = [
            stack.enter_context(
                started(
                    [CAPPED, "320", *EBBTIDE, "run", "--stats", path, "--", *worker],
                    stderr=subprocess.STDOUT,
                )
            )
            for path in stats_paths
        ]
        client.wait_for_workers(2, TIMEOUT_SECONDS)
        totals = [
            client.submit(total_of_multiples, factor, workers=[address])
            for factor, address in enumerate(client.nthreads(), start=2)
        ]
        expected = [factor * count * (count - 1) // 2 for factor in (2, 3)]
        assert [total.result(TIMEOUT_SECONDS) for total in totals] == expected
        del totals
        wait_until(lambda: not any(client.has_what().values()))  # or the last worker cannot retire
        client.retire_workers(list(client.nthreads()))
        for launcher, path in zip(launchers, stats_paths, strict=True):
            log, _ = launcher.communicate(timeout=TIMEOUT_SECONDS)
            assert_paged(Outcome(launcher.returncode, "", log, read_stats(path)).succeeded())
