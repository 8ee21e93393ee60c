"""Each family's formats, from its template to a client and back, with nothing named by a flag."""

import json
import random

import anthropic
import openai
import pytest

from kvrelay import Client
from testing.agents import MODEL as SCRIPTED
from testing.agents import ScriptedService
from testing.checkpoints import EOS_ID
from tests.router.families import FAMILIES
from tests.router.harness import CHAT, MODEL, WEATHER, Router
from tests.router.inputs.test_delimiters import check_every_place, prompt, serve
from tests.router.structured_output.rig import Model, as_format

ARGUMENTS = {"city": "Oslo", "days": 2}
FUNCTION = WEATHER["function"]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


@pytest.fixture(
    scope="module",  # the slow ones have formats that other tests cover
    params=[
        pytest.param(name, marks=[pytest.mark.slow] * (name in ("nemotron_3", "glm5_3"))) for name in FAMILIES
    ],
)
def family(request):
    return FAMILIES[request.param]


@pytest.fixture(scope="module")
def server(family, tmp_path_factory):
    with Router(family.write(tmp_path_factory.mktemp("family"))) as router:
        yield router


@pytest.fixture(scope="module")
def model(server):
    return Model(server.config.model.folder)


# Each of these asks, yields the reasoning and the call that it got, and sends them back with a result.


def chat(server, stream):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    request = {"model": MODEL, "tools": [WEATHER], "extra_body": THINKING}
    if stream:
        with client.chat.completions.stream(messages=CHAT, **request) as events:
            (choice,) = events.get_final_completion().choices
    else:
        (choice,) = client.chat.completions.create(messages=CHAT, **request).choices
    message = choice.message
    (call,) = message.tool_calls
    assert choice.finish_reason == "tool_calls"
    yield message.reasoning, message.content or "", call.function.name, json.loads(call.function.arguments)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    client.chat.completions.create(messages=[*CHAT, message.to_dict(), result], **request)


def responses(server, stream):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    request = {"model": MODEL, "tools": [FUNCTION | {"type": "function", "strict": False}]}
    request["extra_body"] = THINKING
    reply = client.responses.create(input="Hi", stream=stream, **request)
    reply = list(reply)[-1].response if stream else reply
    thought, *_, call = reply.output
    yield thought.content[0].text, reply.output_text, call.name, json.loads(call.arguments)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    client.responses.create(input=[result], previous_response_id=reply.id, **request)


def messages(server, stream):
    client = anthropic.Anthropic(base_url=server.url, api_key="none")
    tool = {"name": FUNCTION["name"], "input_schema": FUNCTION["parameters"]}
    request = {"model": MODEL, "tools": [tool], "max_tokens": 400, "thinking": {"type": "adaptive"}}
    if stream:
        with client.messages.stream(messages=CHAT, **request) as events:
            reply = events.get_final_message()
    else:
        reply = client.messages.create(messages=CHAT, **request)
    thought, *texts, call = reply.content
    assert reply.stop_reason == "tool_use"
    yield thought.thinking, "".join(block.text for block in texts), call.name, call.input
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "Rain"}]}
    client.messages.create(
        messages=[*CHAT, {"role": "assistant", "content": reply.content}, result], **request
    )


def grpc(server, stream):
    with Client(server.grpc_address) as client:
        answer = (client.stream_chat if stream else client.chat)(CHAT, tools=[WEATHER], **THINKING)
        chunks = list(answer) if stream else [answer]
        reasoning, text = (
            "".join(getattr(chunk, name) for chunk in chunks) for name in ("reasoning", "text")
        )
        parts = [call for chunk in chunks for call in chunk.tool_calls]
        function = {"name": parts[0].name, "arguments": "".join(call.arguments for call in parts)}
        yield reasoning, text, function["name"], json.loads(function["arguments"])
        calls = [{"id": parts[0].id, "function": function}]
        said = {"role": "assistant", "reasoning": reasoning, "tool_calls": calls}
        result = {"role": "tool", "tool_call_id": parts[0].id, "content": "Rain"}
        client.chat([*CHAT, said, result], tools=[WEATHER], **THINKING)


@pytest.mark.parametrize(
    ("api", "stream"),
    [
        pytest.param(
            api, stream, marks=[] if (api, stream) in ((chat, True), (grpc, False)) else pytest.mark.slow
        )
        for api in (chat, responses, messages, grpc)
        for stream in (False, True)
    ],
)
def test_a_thought_and_a_call_are_read_and_written_back_as_the_model_gave_them(family, server, api, stream):
    server.fleet.known_limits = type(server.fleet.known_limits)(max_model_len=9999, capacity_tokens=9999)
    server.say(family.thought + family.call)
    steps = api(server, stream)
    assert next(steps) == ("Hm.", "", "weather", ARGUMENTS)
    asked = server.last_prompt
    assert next(steps, None) is None
    written = family.thought + family.call.replace(  # gpt-oss is shown its calls with the recipient first
        "<|channel|>commentary to=functions.weather <|constrain|>",
        " to=functions.weather<|channel|>commentary ",
    )
    assert server.last_prompt.startswith(asked + written)
    assert "Rain" in server.last_prompt.removeprefix(asked + written)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_forced_call_follows_the_reasoning_in_the_models_own_format(family, model, choice):
    fields = {"tools": [WEATHER], "tool_choice": choice, **THINKING}
    assert model.accepts(family.thought + family.call, **fields)
    assert not model.accepts(family.thought + family.call.replace("2", "x"), **fields)
    assert not model.accepts(f"{family.thought}{family.final}Hello", **fields)
    job = model.prompt(**fields)
    phrases = [getattr(job.text_options[0].syntax.tool_format, "value_end", "}"), *family.reserved.split()]
    message, finish = model.random_answer(job, random.Random(0), phrases)
    assert (message.text, finish) == ("", "tool_calls")
    assert {tuple(json.loads(call.arguments)) for call in message.calls} == {("city", "days")}


@pytest.mark.parametrize("family", ["gemma4"], indirect=True)
def test_gemma_may_repeat_the_empty_thought_of_its_prompt(family, model):
    assert model.read("<|channel>thought\n<channel|>Hello").text == "Hello"


def test_a_strict_tool_leaves_the_choice_to_the_model(family, model):
    fields = {"tools": [{"function": FUNCTION | {"strict": True}}], **THINKING}
    assert model.accepts(family.thought + family.call, **fields)
    assert model.accepts(f"{family.thought}{family.final}Hello", **fields)
    assert not model.accepts(family.thought + family.call.replace("2", "x"), **fields)


def test_a_response_format_follows_the_reasoning(family, model):
    fields, start = as_format(FUNCTION["parameters"]) | THINKING, family.thought + family.final
    assert model.accepts(start + json.dumps(ARGUMENTS), **fields)
    assert not model.accepts(f"{start}Hello", **fields)
    message = model.read(start + json.dumps(ARGUMENTS), **fields)
    assert (message.reasoning, json.loads(message.text)) == ("Hm.", ARGUMENTS)


def test_no_place_in_a_request_makes_a_control_token(family, model):
    check_every_place(model.served, family.reserved.split(), stripped=("<|channel>", "<channel|>"))


@pytest.mark.parametrize("name", ["deepseek_v4", "kimi_k25", "minimax_m2"])
def test_a_think_tag_is_a_token_in_an_answer_and_text_from_a_user_or_a_tool(tmp_path, name):
    served = serve(FAMILIES[name].write(tmp_path))

    def num_tags(role, text):
        token_ids = prompt(served, [*CHAT, {"role": role, "content": text}]).encode("")
        return token_ids.count(served.tokenizer.vocabulary.added_ids["</think>"])

    added = [num_tags(role, "a</think>b") - num_tags(role, "a") for role in ("assistant", "user", "tool")]
    assert added == [1, 0, 0]


@pytest.mark.parametrize(
    ("name", "ends"), [("gpt_oss", "<|call|><|return|>"), ("gemma4", "<turn|><|tool_response>")]
)
def test_the_formats_end_tokens_end_an_answer_though_no_config_lists_them(tmp_path, name, ends):
    served = Model(FAMILIES[name].write(tmp_path)).served
    assert served.end_token_ids == {EOS_ID, *served.tokenizer.encode(ends, add_special_tokens=False)}


@pytest.mark.slow
def test_a_forced_call_outlives_its_worker(family, tmp_path):
    tokenizer, text = family.tokenizer(), family.thought + family.call
    with ScriptedService(tmp_path, lambda _: text, tokenizer=tokenizer) as service:
        service.kill_a_worker_after(len(tokenizer.encode(text.partition("lo")[0])))
        client = openai.OpenAI(base_url=f"{service.url}/v1", api_key="none")
        request = {"messages": CHAT, "tools": [WEATHER], "tool_choice": "required", "extra_body": THINKING}
        with client.chat.completions.stream(model=SCRIPTED, **request) as events:
            message = events.get_final_completion().choices[0].message
    assert service.num_kills == 1
    assert (message.reasoning, json.loads(message.tool_calls[0].function.arguments)) == ("Hm.", ARGUMENTS)
