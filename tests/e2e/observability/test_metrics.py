"""The metrics under vLLM's names, from real workers and in a real Prometheus."""

import json
import math
import subprocess
from contextlib import ExitStack

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvrelay_cli.supervisor.ports import is_listening, reserve_port
from testing.servers import wait_until
from tests.e2e.handoff.deployment import fresh_prompt

# What the Grafana dashboards of vLLM 0.26.0 ask for, by the shape of the query.
OURS = '{model_name="tiny"}'
LATENCIES = ("e2e_request_latency_seconds", "time_to_first_token_seconds", "inter_token_latency_seconds")
SHAPES = {
    "NAME": ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting"),
    "rate(NAME[1m]) > 0": (
        "prompt_tokens_total",
        "generation_tokens_total",
        "iteration_tokens_total_count",
        "request_max_num_generation_tokens_sum",
        *(f"request_{stage}_time_seconds_sum" for stage in ("queue", "prefill", "decode")),
        *(f"{name}_{part}" for name in LATENCIES for part in ("sum", "count")),
    ),
    "sum by (finished_reason) (increase(NAME[1m])) > 0": ("request_success_total",),
    "histogram_quantile(0.99, sum by (le) (rate(NAME[1m])))": [
        f"{name}_bucket" for name in (*LATENCIES, "request_prompt_tokens", "request_generation_tokens")
    ],
}


def samples(router):
    families = text_string_to_metric_families(router.request("/metrics")[1])
    return [sample for family in families for sample in family.samples]


def total(samples, name, **labels):
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def test_a_request_that_is_handed_off_counts_once_and_names_its_weights(roles):
    router, prompt = roles.router, fresh_prompt(64)
    before = samples(router)
    reply = router.post("/v1/completions", prompt=prompt, max_tokens=5, ignore_eos=True)
    chunks = list(router.stream(prompt=prompt, max_tokens=5, ignore_eos=True))
    router.wait_idle()
    after = samples(router)

    def growth(name, **labels):
        labels["model_name"] = router.model_name
        return total(after, f"vllm:{name}", **labels) - total(before, f"vllm:{name}", **labels)

    assert (growth("prompt_tokens_total"), growth("prefix_cache_hits_total")) == (128, 63)
    assert growth("generation_tokens_total") == growth("request_generation_tokens_sum") == 10
    assert growth("request_success_total", finished_reason="length") == 2
    assert 2 <= growth("inter_token_latency_seconds_count") <= 8
    assert growth("inter_token_latency_seconds_sum") == pytest.approx(
        growth("request_decode_time_seconds_sum"), abs=0.2
    )
    (fingerprint,) = {each["system_fingerprint"] for each in (reply, *chunks)}
    assert {worker["fingerprint"] for worker in router.workers()} == {fingerprint}
    assert total(after, "kvrelay_fleet_worker_info", fingerprint=fingerprint) == 2
    (line,) = [line for line in router.log.splitlines() if reply["id"] in line]
    assert f"recoveries=0 fingerprint={fingerprint} queue_ms=" in line


@pytest.fixture
def prometheus(roles, tmp_path):
    """Asks a Prometheus that has scraped two routers while each served three requests of 5 tokens."""
    with ExitStack() as stack:
        flags = ["--served-model-name", "tiny"]
        routers = [roles.cluster.router(roles.prefill, roles.decode, flags=flags) for _ in range(2)]
        for router in routers:
            stack.callback(router.kill)
            router.wait_ready()
        job = {"job_name": "vllm", "static_configs": [{"targets": [router.address for router in routers]}]}
        (tmp_path / "config").write_text(
            json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]})
        )
        port = reserve_port("127.0.0.1", stack)
        command = ["prometheus", "--config.file=config", "--storage.tsdb.path=data"]
        command.append(f"--web.listen-address=127.0.0.1:{port}")
        stack.callback(stack.enter_context(subprocess.Popen(command, cwd=tmp_path)).kill)
        client = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False))
        wait_until(
            lambda: is_listening("127.0.0.1", port) and client.get("/-/ready").is_success, "Prometheus"
        )

        def ask(query):
            response = client.get("/api/v1/query", params={"query": query}).raise_for_status()
            return [float(series["value"][1]) for series in response.json()["data"]["result"]]

        wait_until(lambda: ask("up") == [1, 1], "a first scrape")
        for router in routers * 3:
            router.complete(fresh_prompt(40), max_tokens=5, ignore_eos=True)
        wait_until(lambda: ask("sum(vllm:request_success_total)") == [6], "a later scrape")
        wait_until(lambda: ask("min(vllm:iteration_tokens_total_count) > 0"), "the workers' reports")
        yield ask


@pytest.mark.slow
@pytest.mark.needs("prometheus")
def test_every_query_of_vllms_dashboards_has_data_and_two_routers_add_up(prometheus):
    for shape, names in SHAPES.items():
        for query in (shape.replace("NAME", f"vllm:{name}{OURS}") for name in names):
            values = prometheus(query)
            assert values, query
            assert all(map(math.isfinite, values)), query
    assert prometheus("sum(vllm:generation_tokens_total)") == [6 * 5]
    two_thirds = pytest.approx([6 * 45 * 2 / 3])  # the workers' third router is not scraped
    wait_until(
        lambda: prometheus("sum(vllm:iteration_tokens_total_sum)") == two_thirds, "the workers' counts"
    )
