"""promtool on the alerts and the dashboard. tests/helm/deploy checks their metrics against running pods."""

import json
import re

import pytest

from testing.kubernetes import CHART, run
from testing.monitoring import alert_rules, dashboard_queries

pytestmark = pytest.mark.needs("helm", "promtool")

MINUTES = 30
RISING, ZERO, ONE = f"0+600x{MINUTES}", f"0x{MINUTES}", f"1x{MINUTES}"
APPEARS = f"_x{MINUTES - 3} 1x3"  # a counter's first event, three minutes ago
FIRST_TOKEN, OUTPUT_TOKEN = (
    f"router_time_{what}_token_seconds_bucket" for what in ("to_first", "per_output")
)
HEALTHY = {
    "router_open_sequences{}": ONE,
    'router_workers{role="prefill"}': ONE,
    'router_workers{role="decode"}': ONE,
    "router_queued_requests{}": "0 0 0 9 " * 8,
    "router_requests_total{}": RISING,
    'router_errors_total{status="400"}': RISING,
    'router_error_causes_total{status="429",cause="tokens_per_minute"}': RISING,
    'router_requests_given_up_total{cause="long ago"}': ONE,
    "router_workers_lost_total{}": f"0x10 1x{MINUTES}",
    "worker_ready{}": ONE,
    "worker_preemptions_total{}": ZERO,
    **{f'{FIRST_TOKEN}{{le="{bound}"}}': RISING for bound in ("1", "10", "+Inf")},
    **{f'{OUTPUT_TOKEN}{{le="{bound}"}}': RISING for bound in ("0.05", "1", "+Inf")},
}


def version(name, prefill, decode, share):
    labels = f'model_name="chat",model_version="{name}"'
    return {
        f'router_workers{{{labels},role="prefill"}}': prefill,
        f'router_workers{{{labels},role="decode"}}': decode,
        f"fleet_traffic_share{{{labels}}}": share,
    }


RETIRED = version("old", ZERO, ZERO, share=ZERO) | version("new", ONE, ONE, share=ONE)
# What changes for each alert to fire, and no other.
FAULTS = [
    ("KvrelayNoRouter", {"router_open_sequences{}": "1 stale"}),
    ("KvrelayNoWorkers", {'router_workers{role="prefill"}': ZERO, 'router_workers{role="decode"}': ZERO}),
    ("KvrelayRequestsGivenUp", {'router_requests_given_up_total{cause="no_worker"}': APPEARS}),
    ("KvrelayRequestsGivenUp", {'router_requests_given_up_total{cause="no_worker"}': RISING}),
    ("KvrelayServerErrors", {'router_errors_total{status="503"}': f"0+12x{MINUTES}"}),
    ("KvrelayTierMissing", {'router_workers{role="decode"}': ZERO}),
    ("KvrelayNoWorkers", version("old", ZERO, ZERO, share=ONE) | version("new", ONE, ONE, share=ZERO)),
    ("KvrelayNoWorkers", version("old", ZERO, ZERO, share=ZERO) | version("new", ZERO, ZERO, share=ZERO)),
    ("KvrelayTierMissing", version("new", ONE, ZERO, share=ONE)),
    ("KvrelayWorkerNotReady", {"worker_ready{}": ZERO}),
    ("KvrelayWorkersFailing", {"router_workers_lost_total{}": f"0x10 1 2 3x{MINUTES}"}),
    ("KvrelayOverloaded", {'router_error_causes_total{status="429",cause="overloaded"}': RISING}),
    ("KvrelayTenantsFileBroken", {"router_tenants_file_broken{}": ONE}),
    ("KvrelayOverloaded", {"router_queued_requests{}": ONE}),
    ("KvrelaySlowFirstToken", {f'{FIRST_TOKEN}{{le="1"}}': ZERO}),
    ("KvrelaySlowOutput", {f'{OUTPUT_TOKEN}{{le="0.05"}}': ZERO}),
    ("KvrelayKvPressure", {"worker_preemptions_total{}": RISING}),
    ("KvrelayKvCopiesFailing", {'kv_failures_total{route="tcp",reason="timeout"}': RISING}),
    ("KvrelayKvDamaged", {'kv_failures_total{route="disk",reason="checksum"}': APPEARS}),
]


def case(alert, changes):
    series = [
        {
            "series": "kvrelay_" + name.replace("{", '{namespace="llm",release="kvrelay",pod="p",'),
            "values": text,
        }
        for name, text in (HEALTHY | changes).items()
    ]
    check = {
        "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": f"{MINUTES}m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    return {"name": alert or "healthy", "interval": "1m", "input_series": series, "promql_expr_test": [check]}


def test_each_alert_fires_for_its_fault_alone_and_is_explained(tmp_path):
    rules = alert_rules()
    (tmp_path / "rules").write_text(json.dumps({"groups": [{"name": "kvrelay", "rules": rules}]}))
    run("promtool", "check", "rules", tmp_path / "rules")
    cases = [case(None, {}), case(None, RETIRED), *(case(*fault) for fault in FAULTS)]
    (tmp_path / "tests").write_text(json.dumps({"rule_files": ["rules"], "tests": cases}))
    run("promtool", "test", "rules", tmp_path / "tests")

    page = (CHART.parent / "docs/guides/operations.md").read_text()
    explained = re.findall(r"^\| `(Kvrelay\w+)`", page, re.M)
    assert {rule["alert"] for rule in rules} == {alert for alert, _ in FAULTS} == set(explained)


def test_the_dashboard_asks_valid_queries(tmp_path):
    rules = [
        {"record": f"panel:{index}", "expr": query.replace("$__rate_interval", "1m")}
        for index, query in enumerate(dashboard_queries())
    ]
    assert len(rules) > 20
    (tmp_path / "rules").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    run("promtool", "check", "rules", tmp_path / "rules")
