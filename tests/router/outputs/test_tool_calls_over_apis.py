"""A model's slips, as the clients of each API see them."""

import json

import pytest

from kvrelay import Client
from tests.router.harness import AGENT_TEMPLATE, CHAT, Router, data_of
from tests.router.outputs.calls import FORMATS, TOOLS, decoded

QWEN = FORMATS["qwen3_xml"]
SAVE = {"name": "save", "parameters": TOOLS["save"]}
CALL = ("save", {"text": 'end = "</parameter>"', "path": "a.py", "zip": "10115"})
TEXT = QWEN.write(CALL)


@pytest.fixture(scope="module")
def coder(folder):
    with Router(folder, chat_template=AGENT_TEMPLATE, tool_call_parser="qwen3_xml") as router:
        yield router


def chat(router, stream, **fields):
    body = {"messages": CHAT, "tools": [{"function": SAVE}], **fields}
    path = "/v1/chat/completions"
    replies = router.events(path, **body) if stream else [router.post(path, **body)]
    choices = [reply["choices"][0] for reply in replies]
    messages = [choice["delta" if stream else "message"] for choice in choices]
    functions = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    arguments = decoded("".join(function["arguments"] for function in functions))
    calls = [(function["name"], arguments) for function in functions if "name" in function]
    return (
        "".join(m.get("content") or "" for m in messages),
        calls,
        choices[-1]["finish_reason"] == "tool_calls",
    )


def responses(router, stream, **fields):
    body = {"input": "Hi", "tools": [SAVE | {"type": "function"}], "stream": stream, **fields}
    reply = router.http.post("/v1/responses", json=body)
    items = (json.loads(data_of(reply.content)[-1])["response"] if stream else reply.json())["output"]
    calls = [item for item in items if item["type"] == "function_call"]
    return (
        "".join(item["content"][0]["text"] for item in items if item["type"] == "message"),
        [(call["name"], decoded(call["arguments"])) for call in calls],
        any(call["status"] == "completed" for call in calls),
    )


def grpc(router, stream, **fields):
    with Client(router.grpc_address) as client:
        ask = client.stream_chat if stream else client.chat
        answer = ask(CHAT, tools=[{"type": "function", "function": SAVE}], **fields)
        chunks = list(answer) if stream else [answer]
    parts = [call for chunk in chunks for call in chunk.tool_calls]
    arguments = decoded("".join(call.arguments for call in parts))
    calls = [(call.name, arguments) for call in parts if call.name]
    return "".join(chunk.text for chunk in chunks), calls, chunks[-1].finish_reason == "tool_calls"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ask", [chat, responses, grpc])
def test_only_a_whole_call_is_reported_as_one(coder, ask, stream):
    for text in (TEXT, TEXT.replace("a.py\n</parameter>", "a.py")):
        coder.say(text)
        assert ask(coder, stream) == ("", [CALL], True)
    assert ask(coder, stream, stop="absent") == ("", [CALL], True)
    unfinished = TEXT.partition(".py")[0]
    assert ask(coder, stream, stop=".py") == (unfinished, [], False)
    limit = {"max_output_tokens" if ask is responses else "max_tokens": len(coder.encode(unfinished))}
    assert ask(coder, stream, **limit) == ("", [("save", None)], False)
    coder.say(unfinished)
    assert ask(coder, stream) == (unfinished, [], False)
    coder.say(long := unfinished + "x" * 260)
    assert ask(coder, stream) == (long, [("save", None)] * stream, False)
    coder.wait_idle()
