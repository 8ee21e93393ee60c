"""The queries of the ScaledObjects, as Prometheus works them out."""

import json

import pytest

from testing import REPOSITORY
from testing.kubernetes import run
from testing.monitoring import keda_queries

pytestmark = pytest.mark.needs("helm", "promtool")

OURS = 'namespace="llm",release="kvrelay"'


def test_the_chart_has_the_rules_of_the_guide():
    guide = (REPOSITORY / "docs/guides/autoscaling.md").read_text().replace("SELECTOR", OURS)
    queries = keda_queries()
    assert queries.keys() == {"prefill", "decode"}
    for role, query in queries.items():
        assert f"| {role} | `{query}` |" in guide


def test_each_workload_asks_for_the_pods_that_its_own_model_would_fill(tmp_path):
    def series(labels, prefill, backlog_s, decode):
        for pod in ("one", "two"):  # each router reports the whole fleet
            for name, more, value in (
                ("needed_workers", ',work="prefill"', prefill),
                ("needed_workers", ',work="decode"', decode),
                ("backlog_seconds", "", backlog_s),
            ):
                yield {
                    "series": f'kvrelay_fleet_{name}{{{labels},pod="{pod}"{more}}}',
                    "values": f"{value}x8",
                }

    def asked(values):
        return keda_queries({"extraModels": {"b": {"name": "other"}}, **values}).values()

    # The first model's prompts would fill 2 + 60 / 60 workers and its streams 6. Those of b fill 1 and 12.
    inputs = [
        *series(OURS, 2, 60, 6),
        *series(f'{OURS},model_version="b"', 1, 0, 12),
        *series('namespace="llm",release="other"', 99, 99, 99),
    ]
    combined = {"combined": {"enabled": True, "prefillWorkers": 1, "decodeWorkers": 3}}
    cases = [
        *zip(asked({}), (12, 1, 6, 3), strict=True),  # b-decode, b-prefill, decode, prefill
        *zip(asked({"colocated": {"enabled": True}}), (13, 9), strict=True),
        *zip(asked(combined), (4, 3), strict=True),
        *zip(asked(combined | {"roles": "auto"}), (13 / 4, 9 / 4), strict=True),
    ]
    checks = [
        {"expr": query, "eval_time": "2m", "exp_samples": [{"labels": "{}", "value": pods}]}
        for query, pods in cases
    ]
    test = {"interval": "15s", "input_series": inputs, "promql_expr_test": checks}
    (tmp_path / "test.json").write_text(json.dumps({"tests": [test]}))
    run("promtool", "test", "rules", tmp_path / "test.json")
