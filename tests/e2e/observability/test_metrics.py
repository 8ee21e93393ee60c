"""The metrics under vLLM's names, from real workers and in a real Prometheus."""

import json
import math
import subprocess
from pathlib import Path
from string import Template
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvrelay_cli.supervisor.ports import is_listening, reserve_port
from testing.monitoring import dashboard_queries, queries_of
from testing.servers import Cluster, wait_until
from tests.e2e.handoff.deployment import PATIENT_ROUTER, Stream, fresh_prompt, worker_flags

VARIABLES = {  # as Grafana would fill them in
    "namespace": "llm",
    "release": "kvrelay",
    **dict.fromkeys(("model_name", "Deployment_id"), "tiny"),
    **dict.fromkeys(("__rate_interval", "__interval", "__range"), "5m"),
}
# What the Grafana dashboards of vLLM 0.26.0 ask for, by the shape of the query.
OURS = '{model_name="tiny"}'
LATENCIES = ("e2e_request_latency_seconds", "time_to_first_token_seconds", "inter_token_latency_seconds")
SHAPES = {
    "NAME": ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting"),
    "rate(NAME[5m]) > 0": (
        "prompt_tokens_total",
        "generation_tokens_total",
        "iteration_tokens_total_count",
        "request_max_num_generation_tokens_sum",
        *(f"request_{stage}_time_seconds_sum" for stage in ("queue", "prefill", "decode")),
        *(f"{name}_{part}" for name in LATENCIES for part in ("sum", "count")),
    ),
    "sum by (finished_reason) (increase(NAME[5m])) > 0": ("request_success_total",),
    "histogram_quantile(0.99, sum by (le) (rate(NAME[5m])))": [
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


@pytest.fixture(scope="module")
def scraped(checkpoint, tmp_path_factory):
    """Two routers and their workers, which a Prometheus scrapes with the labels that the chart gives."""
    folder = tmp_path_factory.mktemp("prometheus")
    with Cluster(checkpoint()) as cluster:
        port, *ports = (reserve_port("127.0.0.1", cluster) for _ in range(3))
        workers = [
            cluster.worker(role, *worker_flags(4096, "--cpu-cache-size=4MiB", f"--metrics-port={port}"))
            for role, port in zip(("prefill", "decode"), ports, strict=True)
        ]
        flags = ["--served-model-name", "tiny", *PATIENT_ROUTER]
        routers = [cluster.router(*workers, flags=flags) for _ in range(2)]
        for router in routers:
            router.wait_for(lambda: router.is_healthy() and len(router.workers()) == 2, "both workers")  # noqa: B023
        targets = [router.address for router in routers] + [f"127.0.0.1:{port}" for port in ports]
        group = {"targets": targets, "labels": {"namespace": "llm", "release": "kvrelay"}}
        job = {"job_name": "kvrelay", "scrape_interval": "1s", "static_configs": [group]}
        (folder / "config").write_text(json.dumps({"scrape_configs": [job]}))
        command = ["prometheus", "--config.file=config", "--storage.tsdb.path=data"]
        command.append(f"--web.listen-address=127.0.0.1:{port}")
        cluster.callback(cluster.enter_context(subprocess.Popen(command, cwd=folder)).kill)
        client = cluster.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False))
        wait_until(
            lambda: is_listening("127.0.0.1", port) and client.get("/-/ready").is_success, "Prometheus"
        )

        def ask(query):
            query = Template(query).substitute(VARIABLES)
            response = client.get("/api/v1/query", params={"query": query}).raise_for_status()
            return [float(series["value"][1]) for series in response.json()["data"]["result"]]

        wait_until(lambda: ask("up") == [1] * 4, "a first scrape")
        for count in (1, 2, 3):  # a rate needs several scrapes
            for router in routers:
                router.complete(fresh_prompt(40), max_tokens=5, ignore_eos=True)
            wait_until(lambda: ask("sum(vllm:request_success_total)") == [2 * count], "a scrape")  # noqa: B023
        wait_until(lambda: ask("min(vllm:iteration_tokens_total_count) > 0"), "the workers' reports")
        yield SimpleNamespace(ask=ask, router=routers[0], decode=workers[1])


def without_data(scraped, queries):
    return [query for query in queries if not any(map(math.isfinite, scraped.ask(query)))]


@pytest.mark.slow
@pytest.mark.needs("prometheus", "helm")
class TestInPrometheus:
    def test_two_routers_add_up(self, scraped):
        assert scraped.ask("sum(vllm:generation_tokens_total)") == [6 * 5]
        total = "sum(vllm:iteration_tokens_total_sum)"
        wait_until(lambda: scraped.ask(total) == pytest.approx([6 * 45]), "the workers' counts")

    def test_what_vllms_dashboards_ask_for_has_data(self, scraped):
        queries = [shape.replace("NAME", f"vllm:{n}{OURS}") for shape, names in SHAPES.items() for n in names]
        assert not without_data(scraped, queries)

    def test_every_query_of_the_dashboards_themselves_has_data(self, scraped, request):
        if (source := request.config.getoption("--vllm-source")) is None:
            pytest.skip("needs --vllm-source=FOLDER")
        files = Path(source, "examples/observability").rglob("*.json")
        queries = {query for file in files for query in queries_of(json.loads(file.read_text()))}
        assert len(queries) > 50
        assert not without_data(scraped, queries)

    def test_every_query_of_the_charts_dashboard_has_data_after_a_recovery(self, scraped):
        stream = Stream(scraped.router, fresh_prompt(40), 1500).read(3)
        scraped.decode.kill()
        stream.read()
        wait_until(lambda: scraped.ask("kvrelay_router_recovery_seconds_count > 0"), "a scrape")
        scraped.decode.start()
        wait_until(lambda: scraped.ask("up") == [1] * 4, "the new worker")
        assert not without_data(scraped, dashboard_queries())
