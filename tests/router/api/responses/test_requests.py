"""Tools, items, truncation and logprobs, as OpenAI's client sends and reads them."""

import json

import pytest

from kvrelay_router.api.responses import request
from testing.agents import call
from tests.router.api.responses.rig import client_of, text_of
from tests.router.harness import MODEL

PATH = "/v1/responses"
ADD = {"type": "function", "name": "add", "parameters": {"type": "object", "properties": {}}}
NOTE = {"type": "custom", "name": "note"}
CRM = {"type": "namespace", "name": "crm", "description": "Customers.", "tools": [ADD, NOTE]}
HOSTED = [
    {"type": "web_search"},
    {"type": "mcp", "server_label": "x", "authorization": "SECRET"},
    {"type": "shell", "environment": {"type": "container_auto"}},
    {"type": "computer_use_preview", "environment": "browser", "display_width": 9, "display_height": 9},
]


@pytest.fixture
def create(agent):
    with client_of(agent) as client:
        yield lambda **fields: client.responses.create(**{"model": MODEL, "input": "Hi"} | fields)


def test_a_namespaces_call_goes_round_beside_hosted_tools(agent, create):
    agent.say(call("crm.add") + call("add"))
    response = create(tools=[*HOSTED, CRM, ADD])
    assert [(item.namespace, item.name) for item in response.output] == [("crm", "add"), (None, "add")]
    assert "Customers." in agent.last_prompt
    assert "web_search" not in agent.last_prompt
    assert "SECRET" not in response.to_json()
    result = {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "7"}]}
    listed = {"type": "mcp_list_tools", "id": "x" * 400, "tools": [{"name": "find", "input_schema": {}}]}
    create(input=[{"type": "web_search_call"}, listed, response.output[0], result], tools=[CRM])
    assert (
        '{"name": "crm.add", "arguments": {}}</tool_call><|im_end|>\n<|im_start|>tool\n7' in agent.last_prompt
    )


def test_a_turn_keeps_all_its_texts_and_thoughts_before_its_results(agent, create):
    def thought(text):
        return {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}

    agent.say(f"Before.{call('add')}After.")
    output = create(tools=[ADD]).output
    result = {"type": "function_call_output", "call_id": "c", "output": "7"}
    texts = [{"role": "assistant", "content": text} for text in "XY"]
    create(input=[thought("A"), thought("B"), *output, result, *texts])
    written = '<tool_call>{"name": "add", "arguments": {}}</tool_call>'
    assert agent.last_prompt.replace("<|im_end|>\n", "").split("<|im_start|>")[1:-1] == [
        f"assistant\n<think>A\nB</think>Before.\nAfter.{written}",
        "tool\n7",
        "assistant\nX",
        "assistant\nY",
    ]


def test_a_custom_tools_text_is_streamed_without_its_json(agent, create):
    text = 'a "b"\n\\n\N{ROCKET}é' * 12
    agent.say(call("crm.note", input=text))
    events = list(create(tools=[CRM], stream=True))
    (item,) = events[-1].response.output
    assert (item.type, item.namespace, item.name, item.input) == ("custom_tool_call", "crm", "note", text)
    assert text_of(events, "custom_tool_call_input") == text
    assert sum(event.type == "response.custom_tool_call_input.delta" for event in events) > 9
    create(input=[item, {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Noted."}])
    assert json.dumps({"input": text}, ensure_ascii=False) in agent.last_prompt
    for arguments, expected in (({"text": "x"}, "x"), ({"input": "\ud83d!"}, "?!"), ({"a": 1}, '{"a": 1}')):
        agent.say(call("note", **arguments))
        events = list(create(tools=[NOTE], stream=True))
        assert events[-1].response.output[0].input == text_of(events, "custom_tool_call_input") == expected


def test_allowed_tools_and_grammars_narrow_the_calls_but_not_the_prompt(agent, create):
    tools = [ADD, NOTE | {"format": {"type": "grammar", "syntax": "regex", "definition": "zebra+"}}]
    agent.say(call("add"))
    create(tools=tools)
    prompt = agent.last_prompt
    assert "zebra" in agent.last_params.grammar
    allowed = [{"type": "function", "name": "add"}, HOSTED[0]]
    create(tools=tools, tool_choice={"type": "allowed_tools", "mode": "auto", "tools": allowed})
    assert agent.last_prompt == prompt
    assert "add" in agent.last_params.grammar
    assert "note" not in agent.last_params.grammar
    create(tools=[CRM], tool_choice={"type": "custom", "name": "note"})
    assert "crm.note" in agent.last_params.grammar
    assert "crm.add" not in agent.last_params.grammar


def test_the_built_in_tools_that_a_client_runs_have_their_own_items(agent, create):
    tools = [{"type": "apply_patch"}, {"type": "shell"}, {"type": "tool_search", "execution": "client"}]
    operation = {"type": "create_file", "path": "a", "diff": "+b"}
    agent.say(
        call("apply_patch", **operation) + call("shell", commands=["ls"]) + call("tool_search", query="q")
    )
    patch, shell, search = create(tools=tools).output
    assert (patch.operation.to_dict(), shell.action.commands) == (operation, ["ls"])
    assert (search.arguments, search.execution) == ({"query": "q"}, "client")
    results = [
        {"type": "apply_patch_call_output", "call_id": patch.call_id, "status": "failed", "output": "No."},
        {"type": "shell_call_output", "call_id": shell.call_id, "output": [{"stdout": "a.txt"}]},
        {"type": "tool_search_output", "call_id": search.call_id, "execution": "client", "tools": [CRM]},
    ]
    agent.say(call("crm.add"))
    assert create(input=[patch, shell, search, *results]).output[0].namespace == "crm"
    assert all(text in agent.last_prompt for text in ("failed\nNo.", "a.txt", '["ls"]', "crm.add, crm.note"))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": "a " * 3000}, "input"),
        ({"input": [{"type": "compaction"}]}, "input[0].type"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]"),
        (
            {
                "input": [
                    {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_image"}]}
                ]
            },
            "input[0].output[0]",
        ),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].id"),
        ({"tools": [ADD | {"type": "functoin"}]}, "tools[0].type"),
        ({"tools": [{"type": "function", "function": ADD}]}, "tools[0].name"),
        ({"tools": [{"function": ADD}]}, "tools[0].type"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "tree"}}}}, "text.format"),
        ({"moderation": {"model": "omni-moderation-latest"}}, "moderation"),
        ({"tools": [CRM, ADD | {"name": "crm.add"}]}, "tools[1]"),
        ({"tools": [CRM | {"tools": [CRM]}]}, "tools[0].tools[0].type"),
        ({"tools": [NOTE | {"format": {"type": "grammar"}}]}, "tools[0].format"),
        ({"tools": HOSTED, "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [NOTE], "tool_choice": {"type": "allowed_tools", "tools": [ADD]}}, "tool_choice"),
        ({"background": True, "store": False}, "store"),
        ({"background": True, "max_output_tokens": 9999}, "input"),
    ],
)
def test_a_refusal_names_the_requests_own_field(agent, fields, param):
    instructions = {"instructions": "Help."} if fields.get("input") else {}
    assert agent.refusal(PATH, **{"input": "Hi"} | instructions | fields)["param"] == param


def test_truncation_keeps_the_task_and_whole_calls_and_moves_seldom(agent, create):
    items, beginnings = [{"role": "user", "content": "OLD"}, {"role": "user", "content": "TASK"}], set()
    agent.say("Hi")
    for step in range(40):
        items.append({"type": "function_call", "call_id": "c", "name": f"step{step}", "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": "c", "output": f"result{step}"})
        if step >= 30:
            assert create(input=items, instructions="RULES", truncation="auto").status == "completed"
            prompt = agent.last_prompt
            assert "RULES<|im_end|>\n<|im_start|>user\nTASK<|im_end|>\n<|im_start|>assistant" in prompt
            assert f"result{step}" in prompt
            assert 512 <= agent.last_params.max_tokens < 1024
            beginnings.add(prompt[:150])
    assert len(beginnings) <= 5
    assert agent.refusal(PATH, input=items)["code"] == "context_length_exceeded"
    assert agent.refusal(PATH, input="a " * 3000, truncation="auto")["code"] == "context_length_exceeded"
    assert create(input="a " * 900, truncation="auto").status == "completed"


def test_truncation_never_renders_what_is_long_gone(agent, create, monkeypatch):
    rendered, make_job = [], request.make_job
    monkeypatch.setattr(
        request, "make_job", lambda *args: rendered.append(args[1].messages) or make_job(*args)
    )
    items = [{"role": "user", "content": f"<{number}>"} for number in range(9000)]
    first = create(input=items, truncation="auto")
    second = create(input=items, truncation="auto", previous_response_id=first.id)
    assert agent.last_prompt.count("<|im_start|>user") > 80
    assert "<8999>" in agent.last_prompt
    assert max(map(len, rendered)) < 500
    assert "over 16384 messages" in agent.refusal(PATH, previous_response_id=second.id)["message"]


@pytest.mark.parametrize("tokens_per_step", [1, 50])
def test_logprobs_are_those_of_the_texts_tokens(agent, create, tokens_per_step):
    text = "think <to \N{SNOWMAN} so"
    agent.say(f"<think>Hm.</think>\n\n{text}\n{call('add')}")
    agent.fleet.tokens_per_step = tokens_per_step
    fields = {"tools": [ADD], "include": ["message.output_text.logprobs"], "top_logprobs": 2}
    events = list(create(**fields, stream=True))
    scored = create(**fields).output[1].content[0].logprobs
    assert bytes(byte for entry in scored for byte in entry.bytes).decode() == text
    assert {(entry.logprob, len(entry.top_logprobs)) for entry in scored} == {(-0.5, 2)}
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    assert [entry.token for event in deltas for entry in event.logprobs] == [entry.token for entry in scored]
    assert events[-1].response.output[1].content[0].logprobs == scored


def test_input_tokens_are_counted_past_the_context(agent, create):
    count = agent.post(f"{PATH}/input_tokens", input="Hi", tools=[CRM])["input_tokens"]
    assert count == create(tools=[CRM]).usage.input_tokens
    assert agent.post(f"{PATH}/input_tokens", input="a " * 3000)["input_tokens"] > 2048
