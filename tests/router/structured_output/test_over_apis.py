"""Budgets and the final check, through a real router and its real helper processes."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import kvrelay
from kvrelay_router.fleet import FleetLimits
from kvrelay_router.structured_output import compiler
from kvrelay_rpc.helpers.owner import HelperBudget
from testing.grammars import chain_of_definitions
from testing.servers import wait_until
from tests.router.harness import CHAT, data_of
from tests.router.structured_output.rig import as_format, as_tool

SET = {"type": "object", "properties": {"v": {"type": "array", "uniqueItems": True}}}
SLOW_REGEX = {"structured_outputs": {"regex": "a?" * 30_000 + "b"}}
EMAIL = {"properties": {"to": {"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z]+$"}}, "required": ["to"]}


def call(arguments):
    return f'<tool_call>\n{{"name": "edit", "arguments": {json.dumps(arguments)}}}\n</tool_call>'


def costly_helpers(router):
    server = psutil.Process(router.backend.grammars._compiling._server._process.pid)
    helpers = [helper.as_dict(["nice"]) for helper in server.children() if helper.is_running()]
    return [helper for helper in helpers if helper["nice"] > server.nice()]


def test_a_reply_that_follows_every_keyword_ends_as_usual(agent):
    agent.say('{"v": [1, 2]}')
    reply = agent.post("/v1/chat/completions", messages=CHAT, n=2, **as_format(SET))
    assert [(c["message"]["content"], c["finish_reason"]) for c in reply["choices"]] == [
        ('{"v": [1, 2]}', "stop")
    ] * 2
    events = agent.events("/v1/completions", prompt="So: ", echo=True, max_tokens=50, **as_format(SET))
    assert "".join(event["choices"][0]["text"] for event in events) == 'So: {"v": [1, 2]}'
    assert events[-1]["choices"][0]["finish_reason"] == "stop"
    cut = agent.post("/v1/completions", prompt="a", max_tokens=2, **as_format(SET))
    assert cut["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": CHAT, **as_format(SET)}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 50, "structured_outputs": {"json": SET}}),
        ("/v1/responses", {"input": "a", "text": {"format": {"type": "json_schema", "schema": SET}}}),
    ],
)
def test_a_reply_that_breaks_a_keyword_fails_over_http(agent, path, body):
    agent.say('{"v": [1, 1]}')
    error = agent.refusal(path, 422, **body)
    assert error["code"] == "schema_violation"
    assert "at $.v, [1, 1] has non-unique elements. This uniqueItems" in error["message"]
    stream = agent.http.post(path, json=body | {"stream": True}).content
    events = [event for event in data_of(stream) if event != "[DONE]"]
    assert "non-unique" in events[-1]
    assert not any('"finish_reason":"stop"' in event or "response.completed" in event for event in events)


def test_json_that_a_stop_string_cuts_is_no_success(agent):
    agent.say('{"v": "one, two"}')
    fields = {"messages": CHAT, **as_format({"type": "object"})}
    error = agent.refusal("/v1/chat/completions", 422, stop=[","], **fields)
    assert (error["code"], "stop string" in error["message"]) == ("schema_violation", True)
    agent.refusal("/v1/completions", 422, prompt="a", max_tokens=50, stop=",", guided_json={"type": "object"})
    whole = agent.post("/v1/chat/completions", stop=["three"], **fields)["choices"][0]
    assert (whole["message"]["content"], whole["finish_reason"]) == ('{"v": "one, two"}', "stop")


def test_a_reply_that_breaks_a_keyword_fails_over_grpc(agent):
    with kvrelay.Client(agent.grpc_address) as client:
        agent.say('{"v": [1, 2]}')
        assert client.generate("a", max_tokens=50, structured_outputs={"json": SET}).text == '{"v": [1, 2]}'
        agent.say('{"v": [1, 1]}')
        with pytest.raises(kvrelay.KvrelayError, match="non-unique") as failure:
            client.generate("a", max_tokens=50, structured_outputs={"json": SET})
    assert failure.value.code == "schema_violation"


def test_only_a_strict_tool_is_held_to_what_decoding_cannot_enforce(agent):
    agent.say(call({"to": ".a@b"}))
    reply = agent.post("/v1/chat/completions", messages=CHAT, **as_tool(EMAIL, strict=False))
    assert reply["choices"][0]["finish_reason"] == "tool_calls"
    error = agent.refusal("/v1/chat/completions", 422, messages=CHAT, **as_tool(EMAIL))
    assert "the tool 'edit': at $.to" in error["message"]
    agent.say(call({"to": "a.b@c"}))
    assert agent.post("/v1/chat/completions", messages=CHAT, **as_tool(EMAIL))["choices"][0]["message"][
        "tool_calls"
    ]


@pytest.mark.slow
def test_a_pattern_that_backtracks_for_ever_fails_its_own_reply(agent, monkeypatch):
    monkeypatch.setattr(agent.backend.grammars._checking, "_full", HelperBudget(0.3, 64 << 20))
    agent.say(json.dumps("a" * 60))
    schema = {"type": "string", "pattern": "^(?=(a|aa)+b)"}
    error = agent.refusal("/v1/chat/completions", 422, messages=CHAT, **as_format(schema))
    assert "cannot be checked against response_format within 2 s" in error["message"]


def test_a_schema_that_crashes_the_compiler_is_refused_by_name(agent, monkeypatch):
    monkeypatch.setattr(agent.fleet, "known_limits", FleetLimits(1 << 20, 1 << 20))
    schema = chain_of_definitions(2000)
    error = agent.refusal("/v1/chat/completions", messages=CHAT, **as_format(schema))
    assert (error["code"], error["param"]) == ("invalid_schema", "response_format")
    tools = [as_tool(SET, name="sound")["tools"][0], as_tool(schema)["tools"][0]]
    assert "the tool 'edit'" in agent.refusal("/v1/chat/completions", messages=CHAT, tools=tools)["message"]
    assert agent.post("/v1/completions", prompt="a", **as_format({"enum": [1, 2]}))


@pytest.mark.parametrize("budget", [HelperBudget(0.3, 8 << 30), HelperBudget(60, 16 << 20)], ids=str)
def test_a_grammar_over_its_budget_is_refused(agent, monkeypatch, budget):
    monkeypatch.setattr(agent.backend.grammars._compiling, "_full", budget)
    error = agent.refusal("/v1/completions", prompt="a", **SLOW_REGEX)
    assert f"Cannot compile structured_outputs.regex within {compiler._COMPILE}" in error["message"]


def test_costly_grammars_hold_up_no_other_and_stop_when_their_clients_leave(agent, monkeypatch):
    monkeypatch.setattr(agent.backend.grammars._compiling, "_full", HelperBudget(600, 8 << 30))
    assert agent.post("/v1/completions", prompt="a", **as_format({"const": "first"}))
    clients = [socket.create_connection(("127.0.0.1", agent.config.port)) for _ in range(4)]
    for client, end in zip(clients, "bbcd", strict=True):
        body = json.dumps({"prompt": "a", "structured_outputs": {"regex": "a?" * 30_000 + end}})
        head = f"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
    wait_until(lambda: len(costly_helpers(agent)) == 2, "the slow queue to fill")
    assert agent.post("/v1/completions", prompt="a", **as_format({"const": "second"}))
    assert len(costly_helpers(agent)) == 2
    for client in clients:
        client.close()
    wait_until(lambda: not costly_helpers(agent), "the work to stop", timeout_s=5)


def test_requests_with_one_schema_share_one_grammar(agent):
    fields = as_format({"const": "shared", "description": "x" * 900_000})
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda _: agent.post("/v1/completions", prompt=["a", "b"], **fields), range(3)))
    assert len({id(request.params.grammar) for request in agent.fleet.requests}) == 1
    assert len(agent.last_params.grammar) < 1000
