"""A colocated worker with a disk tier, whose pool is so small that a long prompt evicts all else."""

import resource
import sys

import pytest

from testing.servers import Cluster
from testing.traffic import counting
from tests.e2e.handoff.deployment import PATIENT_ROUTER, Deployment, fresh_prompt, worker_flags

PAGE_SIZE = 64  # so that a page's file is larger than the worker's log
POOL_TOKENS = 8 * PAGE_SIZE
NUM_PAGES = 4
LENGTH = NUM_PAGES * PAGE_SIZE


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("disk_cache")


@pytest.fixture(scope="module")
def service(checkpoint, oracle, folder):
    with Cluster(checkpoint()) as cluster:
        flags = worker_flags(POOL_TOKENS, "--cpu-cache-size=0", f"--disk-cache={folder}", page_size=PAGE_SIZE)
        worker = cluster.worker("colocated", *flags)
        server = cluster.router(worker, flags=PATIENT_ROUTER).wait_ready()
        yield Deployment(server, oracle(checkpoint()), worker, worker)


def save(service, folder, prompt):
    """Returns the files of the prompt's pages. A page is in use until it is written."""
    service.server.wait_idle()
    before = set(folder.iterdir())
    assert service.complete(prompt, max_tokens=1) == 0
    service.server.wait_for(lambda: len(set(folder.iterdir()) - before) == NUM_PAGES, "files")
    service.server.wait_idle()
    return sorted(set(folder.iterdir()) - before)


def evict_the_pool(service):
    service.complete(fresh_prompt(service.server.total("pages_total", "prefill") * PAGE_SIZE), max_tokens=1)


def test_it_is_warm_after_a_crash(service, folder):
    prompt = fresh_prompt(LENGTH)
    with service.checked(killed=service.prefill):
        save(service, folder, prompt)
        service.kill(service.prefill)
        service.restart(service.prefill)
        with counting(service.server) as growth:
            assert service.complete(prompt) == LENGTH - 1
    assert (growth["prefill", "restored_tokens"], growth["prefill", "prefilled_tokens"]) == (LENGTH - 1, 1)


def flip_a_bit(data):
    return data[:-1000] + bytes([data[-1000] ^ 0x40]) + data[-999:]


@pytest.mark.parametrize("damage", [flip_a_bit, lambda data: data[:-1]], ids=["flipped", "truncated"])
def test_a_damaged_file_is_a_miss_and_a_warning(service, folder, damage):
    prompt = fresh_prompt(LENGTH)
    with service.checked():
        file = save(service, folder, prompt)[0]
        evict_the_pool(service)
        file.write_bytes(damage(file.read_bytes()))
        with counting(service.server) as growth:
            assert service.complete(prompt) <= LENGTH - PAGE_SIZE
    assert growth["prefill", "restored_tokens"] >= LENGTH - PAGE_SIZE - 1  # the other files were read
    assert "is damaged" in service.prefill.log


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_full_disk_is_a_miss_and_a_warning(service, folder):
    prompt, pid = fresh_prompt(LENGTH), service.prefill.pid
    with service.checked():
        service.server.wait_idle()
        files, limits = set(folder.iterdir()), resource.prlimit(pid, resource.RLIMIT_FSIZE)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (24 << 10, limits[1]))  # a write fails part of the way
        try:
            service.complete(prompt)
            evict_the_pool(service)
            assert service.complete(prompt) == 0
            service.server.wait_for(lambda: set(folder.iterdir()) <= files, "partial files to be removed")
        finally:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)
    assert "Cannot write to the disk cache" in service.prefill.log
