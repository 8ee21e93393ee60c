"""Spans from real roles, as a collector receives them."""

import contextlib
import http.client
import json
import secrets
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from kvrelay_protos import inference_pb2, inference_pb2_grpc
from testing.servers import PATIENCE_S, clean_environment, wait_until
from tests.e2e.handoff.deployment import fresh_prompt

CALLER = "00f067aa0ba902b7"


def traceparent(trace, flags="01"):
    return f"00-{trace}-{CALLER}-{flags}"


@contextlib.contextmanager
def post(router, header, **body):
    with contextlib.closing(
        http.client.HTTPConnection(router.host, router.port, timeout=PATIENCE_S)
    ) as client:
        body = json.dumps({"temperature": 0, "ignore_eos": True} | body)
        client.request("POST", "/v1/completions", body, {"traceparent": header})
        with client.getresponse() as response:
            yield response


def complete(router, **body):
    """Returns the id of its trace."""
    trace = secrets.token_hex(16)
    with post(router, traceparent(trace), **body) as response:
        response.read()
    return trace


def wait_for_spans(roles, trace, *services):
    """Until the router's root, and a whole sequence from each of these workers, have come."""

    def arrived():
        spans = roles.collector.spans(trace)
        whole = {span.service for span in spans if span.name == "sequence" or span.parent == CALLER}
        return spans if whole >= {"router", *services} else None

    return wait_until(arrived, "a trace")


def outline(spans, parent=CALLER):
    return [(span.name, outline(spans, span.id)) for span in spans if span.parent == parent]


def stages(*names):
    return "attempt", [("sequence", [(name, []) for name in names])]


@pytest.mark.parametrize("max_tokens", [3, 200])
def test_a_request_is_one_tree_across_the_roles_whatever_its_length(roles, max_tokens):
    trace = complete(roles.router, prompt=fresh_prompt(40), max_tokens=max_tokens)
    spans = wait_for_spans(roles, trace, "prefill", "decode")

    attempts = stages("queue", "prefill"), stages("queue", "transfer", "decode")
    assert outline(spans) == [("POST /v1/completions", [("intake", []), ("queue", []), *attempts])]
    named = {span.name: span for span in spans}
    assert (named["prefill"].service, named["transfer"].service) == ("prefill", "decode")
    assert named["prefill"].end_ns <= named["transfer"].start_ns < named["decode"].start_ns
    assert named["transfer"].attributes["received_tokens"] == 40
    assert spans[0].attributes.items() >= {"outcome": "completed", "completion_tokens": max_tokens}.items()


def test_grpc_continues_the_callers_trace_and_no_span_has_its_text(roles):
    trace, private = secrets.token_hex(16), "zebrafinch"
    request = inference_pb2.GenerateRequest(
        prompt=private, parameters={"max_tokens": 1, "cache_salt": private}
    )
    with grpc.insecure_channel(roles.router.grpc_address) as channel:
        stub = inference_pb2_grpc.InferenceServiceStub(channel)
        list(stub.Generate(request, metadata=[("traceparent", traceparent(trace))]))

    ((root, children),) = outline(wait_for_spans(roles, trace, "prefill"))
    assert (root, children[-1]) == ("kvrelay.v1.InferenceService/Generate", stages("queue", "prefill"))
    assert private.encode() not in b"".join(roles.collector.bodies)


def test_the_callers_sampling_is_obeyed_and_a_bad_header_begins_a_new_trace(roles):
    unsampled = secrets.token_hex(16)
    for header in (traceparent(unsampled, "00"), "nonsense"):
        with post(roles.router, header, prompt=fresh_prompt(8), max_tokens=2) as response:
            request_id = json.load(response)["id"]

    def roots():
        return [span for span in roles.collector.spans() if span.attributes.get("request_id") == request_id]

    (root,) = wait_until(roots, "a new trace")
    assert root.parent == ""
    wait_for_spans(roles, complete(roles.router, prompt=fresh_prompt(8), max_tokens=2), "prefill", "decode")
    assert roles.collector.spans(unsampled) == []


def test_a_refusal_is_an_error_with_no_message(roles):
    root, intake = wait_for_spans(roles, complete(roles.router, prompt="hi", temperature=-1))
    assert (root.attributes, intake.name) == ({"error.type": "invalid_value"}, "intake")


def test_a_preempted_request_shows_its_swap_and_restore(roles):
    with ThreadPoolExecutor(3) as pool:
        runs = [
            pool.submit(complete, roles.router, prompt=fresh_prompt(16), max_tokens=500) for _ in range(3)
        ]
    timelines = [
        " ".join(
            span.name for span in wait_for_spans(roles, run.result(), "decode") if span.service == "decode"
        )
        for run in runs
    ]
    assert any("decode swap restore" in timeline for timeline in timelines), timelines


def test_a_lost_worker_shows_as_a_failed_attempt_and_a_recovery(roles):
    trace = secrets.token_hex(16)
    with post(
        roles.router,
        traceparent(trace),
        prompt=fresh_prompt(16),
        max_tokens=600,
        stream=True,
        return_token_ids=True,
    ) as reply:
        for _ in range(4):  # two events, so that the second has come from the decode worker
            reply.readline()
        roles.decode.kill()
        assert reply.read().endswith(b"[DONE]\n\n")

    spans = [span for span in wait_for_spans(roles, trace) if span.service == "router"]
    lost, recovery, last = spans[-3:]
    assert lost.attributes.items() >= {"worker": roles.decode.address, "error.type": "worker_lost"}.items()
    assert (recovery.name, recovery.attributes["lost_worker"]) == ("recovery", roles.decode.address)
    assert last.attributes["worker"] == roles.prefill.address
    assert last.start_ns < recovery.end_ns < last.end_ns


def test_opentelemetry_is_loaded_only_when_on_and_a_mute_collector_cannot_keep_a_process_alive():
    program = (
        "import sys, kvrelay_cli.main, kvrelay_router.main, kvrelay_worker.spans\n"
        "from kvrelay_rpc.process import open_tracer\n"
        "assert open_tracer(None, 'router') is None and 'opentelemetry' not in sys.modules\n"
        "tracer = open_tracer(sys.argv[1], 'router')\n"
        "tracer.serve('request', {}).end()\n"
        "tracer.close()"
    )
    with socket.create_server(("127.0.0.1", 0)) as mute:
        command = [sys.executable, "-c", program, f"http://127.0.0.1:{mute.getsockname()[1]}"]
        subprocess.run(
            command,
            env=clean_environment({"OTEL_EXPORTER_OTLP_TIMEOUT": "9999"}),
            timeout=PATIENCE_S,
            check=True,
        )
