"""The queries that the chart asks of Prometheus."""

import json

from testing.kubernetes import render


def alert_rules():
    objects = render({"monitoring": {"alerts": {"enabled": True}}})
    return objects["PrometheusRule", "kvrelay"]["spec"]["groups"][0]["rules"]


def dashboard_queries():
    objects = render({"monitoring": {"dashboard": {"enabled": True}}})
    dashboard = json.loads(objects["ConfigMap", "kvrelay-dashboard"]["data"]["kvrelay.json"])
    return list(queries_of(dashboard))


def queries_of(panel):
    """Of a Grafana dashboard, or of one of its rows or panels."""
    yield from (target["expr"] for target in panel.get("targets", ()) if "expr" in target)
    for inner in panel.get("panels", ()):
        yield from queries_of(inner)


def autoscaler_metrics():
    objects = render({"workers": {"autoscaling": {"enabled": True}}})
    autoscalers = [item for (kind, _), item in objects.items() if kind == "HorizontalPodAutoscaler"]
    metrics = [metric for item in autoscalers for metric in item["spec"]["metrics"]]
    return [metric[metric["type"].lower()]["metric"]["name"] for metric in metrics]


def keda_queries(values=None):
    """By workload, such as decode."""
    keda = {"enabled": True, "prometheusUrl": "http://prometheus:9090"}
    objects = render(
        {"keda": keda, "workers": {"gpus": 0, "autoscaling": {"enabled": True}}, **(values or {})}
    )
    assert not any(kind == "HorizontalPodAutoscaler" for kind, _ in objects)
    return {
        name.removeprefix("kvrelay-"): item["spec"]["triggers"][0]["metadata"]["query"]
        for (kind, name), item in objects.items()
        if kind == "ScaledObject"
    }
