"""`kvrelay status`: what a router's status page shows, in a terminal."""

import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import typer

from kvrelay_core.errors import StartupError

_TIMEOUT_S = 10.0
_RATE_INTERVAL_S = 1.0
_NUM_EVENTS = 5
_TIERS = ("device", "cpu", "disk")


def status(
    url: Annotated[str, typer.Argument(metavar="URL", help="The router.")] = "http://127.0.0.1:8000",
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Show a router's workers, cache, flows, latency and recoveries. Exits with 1 unless all is ready."""
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1").removesuffix("/status")
    report = _fetch(url)
    if report["per_second"] is None:  # it has only just started
        time.sleep(_RATE_INTERVAL_S)
        report = _fetch(url)
    print(json.dumps(report, indent=2) if as_json else "\n".join(map(_printable, _lines(report))))
    needed = [model for model in report.get("models", ()) if not model["retired"]]
    sys.exit(1 if any(each["problem"] for each in (report, *needed)) else 0)


def _fetch(url: str) -> dict[str, Any]:
    import http.client
    import urllib.request

    if not url.startswith(("http://", "https://")):
        raise StartupError(f"{url} is not an HTTP address. Write one such as http://127.0.0.1:8000.")
    key = os.environ.get("KVRELAY_ADMIN_KEY", "").strip()
    if not key.isprintable():  # the HTTP client's error would quote it
        raise StartupError("KVRELAY_ADMIN_KEY holds a line break or a control character. Give one key.")
    if "@" in url:
        raise StartupError("The URL has a password in it. Leave that out, and set KVRELAY_ADMIN_KEY.")
    try:
        request = urllib.request.Request(f"{url}/status.json")
        if key:
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=_TIMEOUT_S) as response:
            report = json.load(response)
    except (OSError, ValueError, http.client.HTTPException) as error:
        if getattr(error, "code", None) in (401, 403):
            raise StartupError(
                f"{url} refused ({error}). Set KVRELAY_ADMIN_KEY to its --admin-key. "
                "A router without one answers only its own machine."
            ) from None
        raise StartupError(f"No router answered at {url} ({error}). Give a router's HTTP address.") from None
    if not isinstance(report, dict) or "per_second" not in report:
        raise StartupError(f"{url} is not a kvrelay router. Give a router's HTTP address.")
    return report


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"{report['model']}: " + (f"not ready. {report['problem']}" if report["problem"] else "ready")
    yield from (warning for warning in report.get("warnings", ()) if warning not in (report["problem"] or ""))
    yield ""
    headings = ["WORKER", "ROLE", "STATE", "RUNNING", "WAITING", "PINNED", *map(str.upper, _TIERS), "WEIGHTS"]
    rows = [headings, *map(_worker_row, report["workers"])]
    if len(models := report.get("models", ())) > 1:
        columns = ["MODEL", "SHARE", "OPEN", "QUEUED", "FAILED", "FIRST TOKEN P50", "STATE"]
        yield from _table([columns, *map(_model_row, models)])
        yield ""
        labels = ["MODEL", *(worker["model"] for worker in report["workers"])]
        rows = [[label, *row] for label, row in zip(labels, rows, strict=True)]
    yield from _table(rows)
    yield ""
    if links := report.get("kv_links"):
        yield from _table([["KV TO", "FROM", "BY", "WHY NOT FASTER"], *map(_link_row, links)])
        yield ""
    yield f"Requests    {_counts(report['requests'])}"
    yield f"Per second  {_counts(report['per_second'] or {})}"
    yield f"Recoveries  {_counts(report['recoveries'])}"
    if errors := report.get("errors"):
        yield "Errors      " + ", ".join("{count:,} {cause} ({status})".format(**error) for error in errors)
    yield ""
    if tenants := report.get("tenants"):
        columns = [name.replace("_", " ").upper() for name in tenants[0]]
        yield from _table([["TENANT", *columns[1:]], *([*map(str, each.values())] for each in tenants)])
        yield ""
    latencies = [
        [name.replace("_", " "), *(_milliseconds(ranks[rank]) for rank in ("p50", "p90", "p99"))]
        for name, ranks in report["latency_s"].items()
    ]
    yield from _table([["LAST 5 MINUTES", "P50", "P90", "P99"], *latencies])
    yield ""
    for event in reversed(report["events"][:_NUM_EVENTS]):
        yield f"{time.strftime('%H:%M:%S', time.localtime(event['time']))} {event['message']}"


def _model_row(model: dict[str, Any]) -> list[str]:
    counts = map(str, (model["open_sequences"], model["queued"], model["finished"]["error"]))
    first_token = _milliseconds(model["latency_s"]["first_token"]["p50"])
    state = "ready"
    if model["problem"]:
        state = "retired" if model["retired"] else f"not ready. {model['problem']}"
    return [model["model"], f"{model['traffic_share']:.0%}", *counts, first_token, state]


def _worker_row(worker: dict[str, Any]) -> list[str]:
    plain = [str(worker[name]) for name in ("address", "role", "state", "running", "waiting")]
    tiers = [_usage(worker["cache"].get(tier)) for tier in _TIERS]
    return [*plain, f"{worker['pinned_share']:.0%}", *tiers, worker.get("fingerprint", "-")]


def _link_row(link: dict[str, Any]) -> list[str]:
    reasons = "; ".join(f"{name}: {reason}" for name, reason in link["skipped"].items())
    return [link["to"], ", ".join(link["from"]), link["transport"], reasons or "-"]


def _usage(tier: dict[str, int] | None) -> str:
    if not tier or not (capacity := tier["capacity_bytes"]):
        return "-"
    size = f"{capacity / 2**30:.1f} GiB" if capacity >= 2**30 else f"{capacity / 2**20:.1f} MiB"
    return f"{tier['used_bytes'] / capacity:.0%} of {size}"


def _counts(counts: dict[str, float]) -> str:
    return ", ".join(f"{round(count, 1):,} {name.replace('_', ' ')}" for name, count in counts.items())


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{1000 * seconds:,.1f} ms"


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def _printable(line: str) -> str:
    """Makes text safe for a terminal, since an event can hold a request id that a client chose."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
