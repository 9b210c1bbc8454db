import os
import signal
import sqlite3

import pytest
import torch
from support import normal

import shark
from shark.tuning.backends import Cluster


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Ray then keeps to loopback, on Linux too.
    import ray

    context = ray.init(_node_ip_address="127.0.0.1", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
    yield ray, context.address_info["gcs_address"]
    ray.shutdown()


@pytest.mark.usefixtures("small_space")
def test_tuning_on_a_cluster_survives_a_killed_worker(cluster, monkeypatch, tmp_path):
    (ray, address), measure, workers = cluster, Cluster.measure, []
    assert address.startswith("127.0.0.1:")

    def killing(self, contests):
        workers.append(ray.get(self._actors[0].__ray_call__.remote(lambda actor: os.getpid())))
        if len(workers) == 2:
            os.kill(workers[-1], signal.SIGKILL)
        return measure(self, contests)

    monkeypatch.setattr(Cluster, "measure", killing)
    shark.tune(torch.nn.Linear(64, 96), (normal(48, 64),), budget_s=600, ray=address, progress=False)
    assert len(set(workers)) == 2 and os.getpid() not in workers
    statuses = sqlite3.connect(tmp_path / "cache" / "tuning.sqlite").execute("SELECT status FROM trials").fetchall()
    assert statuses == [("ok",)] * 10
