import pytest

from kvrelay_cli.hardware import Hardware, visible_gpus
from kvrelay_cli.layout import plan_workers
from kvrelay_cli.settings import Settings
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
    ],
)
def test_roles(num_gpus, options, roles):
    assert "".join(worker.role[0] for worker in plan(num_gpus, **options)) == roles


def test_cpu_workers_share_the_cores():
    assert [worker.options["cpu-threads"] for worker in plan(0, cores=8)] == [4, 4]
    assert [worker.options["cpu-threads"] for worker in plan(0, cores=2, decode=2)] == [1, 1, 1]


def test_workers_on_one_gpu_share_its_memory():
    workers = plan(2, prefill=1, decode=2, **{"gpu-memory-utilization": 0.8})
    assert [worker.gpus for worker in workers] == [("0", "1"), ("1", "0"), ("0", "1")]
    assert [worker.options["gpu-memory-utilization"] for worker in workers] == [0.4, 0.8, 0.4]
    assert {worker.options["device"] for worker in workers} == {"cuda"}


def test_colocate_excludes_counts():
    with pytest.raises(StartupError, match="one or the other"):
        plan(1, colocate=True, decode=2)


@pytest.mark.parametrize(
    ("listed", "gpus"),
    [(None, ("0", "1", "2")), ("2, 0", ("2", "0")), ("1,7,0", ("1",)), ("GPU-ab", ("GPU-ab",)), ("none", ())],
)
def test_cuda_visible_devices(listed, gpus):
    assert visible_gpus(3, listed) == gpus
