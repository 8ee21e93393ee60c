"""Where NCCL listens, and when KV may move over it."""

import os
from pathlib import Path
from unittest import mock

import pytest

from kvrelay_core.config import EngineConfig, ModelSource, TransferConfig, WorkerConfig
from kvrelay_engine.distributed.rank_info import RankInfo
from kvrelay_worker import process
from kvrelay_worker.ranks.nccl import configure_nccl

MODEL = ModelSource("tiny", Path(), "digest")


@pytest.fixture(autouse=True)
def environment():
    with mock.patch.dict(os.environ):
        os.environ.pop("NCCL_SOCKET_IFNAME", None)
        yield


@pytest.mark.parametrize(
    ("host", "interface"), [("127.0.0.1", "=lo"), ("localhost", "=lo"), ("[::1]", "=lo"), ("0.0.0.0", None)]
)
def test_a_worker_of_one_rank_keeps_nccl_to_its_host_before_its_engine_starts(monkeypatch, host, interface):
    def start_engine(*_, **__):
        raise SystemExit(os.environ.get("NCCL_SOCKET_IFNAME"))

    monkeypatch.setattr(process, "start_engine", start_engine)
    with pytest.raises(SystemExit) as stopped:
        process.run_worker(WorkerConfig(MODEL, host=host), [mock.Mock()], mock.Mock())
    assert stopped.value.code == interface


def test_the_users_own_interface_is_kept():
    os.environ["NCCL_SOCKET_IFNAME"] = "ib0"
    configure_nccl(WorkerConfig(MODEL), RankInfo())
    assert os.environ["NCCL_SOCKET_IFNAME"] == "ib0"


def test_an_empty_interface_counts_as_none_as_it_does_for_nccl():
    os.environ["NCCL_SOCKET_IFNAME"] = ""
    configure_nccl(WorkerConfig(MODEL), RankInfo())
    assert os.environ["NCCL_SOCKET_IFNAME"] == "=lo"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "127.0.0.2"])
def test_nccl_keeps_to_loopback_when_it_only_joins_the_ranks_of_one_machine(monkeypatch, host):
    monkeypatch.setattr("kvrelay_worker.ranks.nccl.interface_of", lambda _: None)
    configure_nccl(WorkerConfig(MODEL, EngineConfig(tensor_parallel_size=2), host=host), RankInfo())
    assert os.environ["NCCL_SOCKET_IFNAME"] == "=lo"


def test_kv_avoids_nccl_where_the_hosts_interface_is_unknown(monkeypatch):
    monkeypatch.setattr("kvrelay_worker.ranks.nccl.interface_of", lambda _: None)
    transfer = configure_nccl(WorkerConfig(MODEL), RankInfo()).transfer
    assert "cannot be kept to 127.0.0.1" in transfer.why_not_nccl
    assert not transfer.transports  # so NIXL is still not taken for named


@pytest.mark.parametrize(
    ("layout", "asked", "used"),
    [
        ({}, "ipc nccl tcp", "ipc nccl tcp"),
        ({"data_parallel_size": 2}, "nccl tcp", "nccl tcp"),
        ({"data_parallel_size": 2, "expert_parallel": True}, "ipc nccl tcp", "ipc tcp"),
        ({"tensor_parallel_size": 2}, "ipc nccl tcp", "ipc tcp"),
        ({"pipeline_parallel_size": 2}, "nccl", "tcp"),
        ({"tensor_parallel_size": 2}, "nccl ipc tcp", "ipc tcp"),
        ({"tensor_parallel_size": 2}, "ipc", "ipc"),
    ],
)
def test_kv_never_moves_over_nccl_beside_the_models_collectives(layout, asked, used):
    config = WorkerConfig(MODEL, EngineConfig(**layout), TransferConfig(transports=tuple(asked.split())))
    transfer = configure_nccl(config, RankInfo()).transfer
    assert [name for name in transfer.order if name != "nccl" or not transfer.why_not_nccl] == used.split()


@pytest.mark.parametrize(("asked", "levels"), [("", []), ("nccl tcp", ["WARNING"])])
def test_rank_0_warns_one_who_asked_for_nccl(caplog, asked, levels):
    transfer = TransferConfig(transports=tuple(asked.split()))
    config = WorkerConfig(MODEL, EngineConfig("cuda", tensor_parallel_size=2), transfer)
    with caplog.at_level("INFO"):
        for rank in range(2):
            configure_nccl(config, RankInfo(rank, 2))
    assert [record.levelname for record in caplog.records if "could deadlock" in record.message] == levels
