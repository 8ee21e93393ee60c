import pytest

from kvrelay_cli.options.parallelism import engine_config
from kvrelay_cli.options.settings import Settings
from kvrelay_cli.supervisor.hardware import Hardware, visible_gpus
from kvrelay_cli.supervisor.layout import plan_workers
from kvrelay_core.errors import StartupError


def plan(num_gpus, cores=8, **options):
    return plan_workers(Settings({}).replace(options), Hardware(tuple(map(str, range(num_gpus))), cores))


@pytest.mark.parametrize(
    ("num_gpus", "options", "roles"),
    [
        (0, {}, "pd"),
        (0, {"colocate": True}, "c"),
        (0, {"decode": 2}, "pdd"),
        (1, {}, "c"),
        (1, {"colocate": False}, "pd"),
        (1, {"prefill": 1}, "pd"),
        (2, {}, "pd"),
        (2, {"colocate": True}, "cc"),
        (4, {"decode": 1}, "pppd"),
        (8, {}, "ppdddddd"),
        (2, {"tensor-parallel-size": 2}, "c"),
        (3, {"tensor-parallel-size": 2, "prefill-tensor-parallel-size": 1}, "pd"),
        (8, {"tensor-parallel-size": 2}, "pddd"),
        (8, {"tensor-parallel-size": 2, "data-parallel-size": 2, "colocate": True}, "cc"),
    ],
)
def test_roles(num_gpus, options, roles):
    assert "".join(worker.role[0] for worker in plan(num_gpus, **options)) == roles


@pytest.mark.parametrize(
    ("num_gpus", "options", "has_standby"),
    [
        (1, {}, True),
        (2, {"tensor-parallel-size": 2}, True),
        (1, {"standby": False}, False),
        (2, {}, False),
        (0, {"colocate": True}, False),
    ],
)
def test_a_gpu_worker_with_no_peer_gets_a_standby(num_gpus, options, has_standby):
    assert ("standby" in plan(num_gpus, **options)[0].options) == has_standby


def test_cpu_workers_share_the_cores():
    assert [worker.options["cpu-threads"] for worker in plan(0, cores=8)] == [4, 4]
    assert [worker.options["cpu-threads"] for worker in plan(0, cores=2, decode=2)] == [1, 1, 1]


def test_workers_on_one_gpu_share_its_memory():
    workers = plan(2, prefill=1, decode=2, **{"gpu-memory-utilization": 0.8})
    assert [worker.gpus for worker in workers] == [("0", "1"), ("1", "0"), ("0", "1")]
    assert [worker.options["gpu-memory-utilization"] for worker in workers] == [0.4, 0.8, 0.4]
    assert {worker.options["device"] for worker in workers} == {"cuda"}


def test_each_rank_gets_a_gpu():
    workers = plan(6, **{"tensor-parallel-size": 4, "prefill-tensor-parallel-size": 2})
    assert ["".join(worker.gpus) for worker in workers] == ["012345", "234501"]
    assert {worker.options["gpu-memory-utilization"] for worker in workers} == {0.92}


def test_both_roles_get_a_page_size_that_suits_both():
    layout = {"tensor-parallel-size": 8, "decode-context-parallel-size": 8, "prefill-tensor-parallel-size": 2}
    assert [worker.options["block-size"] for worker in plan(10, **layout)] == [128, 128]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (4, 2, 2, (1, 3))),
        ({"prefill-tensor-parallel-size": 4}, (4, 2, 2, (1, 3))),
        ({"prefill-tensor-parallel-size": 2}, (2, 1, 2, (1, 3))),
        ({"prefill-pipeline-parallel-size": 1}, (4, 2, 1, None)),
        ({"prefill-pipeline-layers": "2,1,1"}, (4, 2, 3, (2, 1, 1))),
    ],
)
def test_prefill_inherits_only_what_still_fits(options, expected):
    both = {"tensor-parallel-size": 4, "decode-context-parallel-size": 2, "pipeline-layers": "1,3"}
    engine = engine_config("prefill", Settings({}).replace(both | options))
    sizes = engine.tensor_parallel_size, engine.context_parallel_size, engine.pipeline_parallel_size
    assert (*sizes, engine.pipeline_layers) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"colocate": True, "decode": 2}, "one or the other"),
        ({"colocate": True, "prefill-tensor-parallel-size": 2}, "one set of ranks"),
        ({"tensor-parallel-size": 4}, "4 ranks, and each needs a GPU of its own, but this machine has 2"),
        ({"prefill-decode-context-parallel-size": 2}, "In the prefill workers' layout"),
        ({"deterministic": True, "prefill-tensor-parallel-size": 2}, "sharded differently"),
        ({"tensor-parallel-size": 2, "nnodes": 2}, "on each node"),
    ],
)
def test_impossible_layouts(options, message):
    with pytest.raises(StartupError, match=message):
        plan(2, **options)


@pytest.mark.parametrize(
    ("listed", "gpus"),
    [(None, ("0", "1", "2")), ("2, 0", ("2", "0")), ("1,7,0", ("1",)), ("GPU-ab", ("GPU-ab",)), ("none", ())],
)
def test_cuda_visible_devices(listed, gpus):
    assert visible_gpus(3, listed) == gpus
