"""What is accepted, what is refused, and what reaches the fleet."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay_router import limits
from kvrelay_router.fleet import FleetLimits
from kvrelay_router.inputs.bodies import ChatBody, CompletionBody
from testing.checkpoints import BOS_ID, EOS_ID, TOKENIZER_SIZE, TURN_END_ID, build_tokenizer
from tests.router.harness import CHAT, MODEL, WEATHER, Router, write_model_folder

COMPLETE, CHATS = "/v1/completions", "/v1/chat/completions"


@pytest.mark.parametrize(
    ("path", "kind", "required"),
    [(COMPLETE, CompletionBody, {"prompt": "a"}), (CHATS, ChatBody, {"messages": CHAT})],
)
def test_null_is_the_same_as_absent(router, path, kind, required):
    required |= {"seed": 1}
    plain = router.post(path, **required)
    params = router.last_params
    nulls = dict.fromkeys([*kind.__struct_fields__, "suffix", "functions", "guided_json", "audio"])
    assert router.post(path, **(nulls | required))["choices"] == plain["choices"]
    assert router.last_params == params


def test_every_sampling_setting_reaches_the_fleet(router):
    settings = {
        "max_tokens": 9, "temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "presence_penalty": 0.5,
        "frequency_penalty": -0.5, "repetition_penalty": 1.2, "min_tokens": 2, "logprobs": 3,
        "prompt_logprobs": 1,
    }  # fmt: skip
    extras = {"seed": -1, "logit_bias": {"7": 2, "5": -1}, "stop_token_ids": [99], "cache_salt": "s"}
    router.post(COMPLETE, prompt=[5, 6], priority=-3, user="ignored", future_field=1, **settings, **extras)
    request = router.fleet.requests[-1]
    assert {name: getattr(request.params, name) for name in settings} == settings
    assert (request.prompt_ids, request.prompt.cache_salt, request.priority) == ([5, 6], "s", -3)
    assert request.params.seed == 2**64 - 1
    assert request.params.logit_bias == ((5, -1), (7, 2))
    assert request.params.stop_token_ids == (EOS_ID, TURN_END_ID, 99)


def test_ignore_eos_keeps_only_the_requests_own_stop_tokens(router):
    router.post(COMPLETE, prompt="a", ignore_eos=True, stop_token_ids=[99])
    assert router.last_params.stop_token_ids == (99,)


def test_each_request_without_a_seed_gets_its_own(router):
    router.post(COMPLETE, prompt=["a", "a"])
    router.post(COMPLETE, prompt="a")
    assert len({request.params.seed for request in router.fleet.requests}) == 3


@pytest.mark.parametrize("setting", [{"temperature": 1e-40}, {"top_p": 1e-12}, {"top_p": 0}])
def test_vanishing_settings_are_greedy(router, setting):
    router.post(COMPLETE, prompt="a", **setting)
    assert (router.last_params.temperature, router.last_params.top_p) == (0, 1)


def test_the_models_defaults_apply_unless_overridden(tmp_path):
    with Router(write_model_folder(tmp_path, temperature=0.6, top_k=20, top_p=0.95)) as router:
        router.post(CHATS, messages=CHAT, top_k=-1)
        params = router.last_params
        assert (params.temperature, params.top_k, params.top_p) == (0.6, 0, 0.95)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", "NaN"), ("temperature", "1e999"), ("temperature", "-1"), ("top_p", "-Infinity"),
        ("n", "0"), ("n", "5000000"), ("seed", "1" * 20), ("seed", "1.5"), ("max_tokens", "-1"),
        ("max_tokens", "0"), ("max_tokens", '"5"'), ("min_tokens", "17"), ("logprobs", "21"),
        ("repetition_penalty", "0"), ("stop", json.dumps(["x"] * 65)), ("stop", "[1]"),
        ("prompt", '""'), ("prompt", "[]"), ("prompt", "[[]]"), ("prompt", '["a", 5]'), ("prompt", "[-1]"),
        ("prompt", "null"), ("prompt", f"[{TOKENIZER_SIZE}]"), ("prompt", json.dumps(["a"] * 2049)),
        ("logit_bias", f'{{"{TOKENIZER_SIZE}": 1}}'), ("logit_bias", '{"x": 1}'),
        ("logit_bias", '{"5": NaN}'),
        ("stop_token_ids", f"[{TOKENIZER_SIZE}]"), ("suffix", '"x"'), ("best_of", "2"),
        ("logprob_token_ids", "[5]"), ("repetition_detection", "{}"), ("max_tokens", "2.5"),
        ("use_beam_search", "true"), ("bad_words", '"x"'), ("truncate_prompt_tokens", "-2"),
        ("structured_outputs", '{"grammar": "root ::= undefined"}'), ("structured_outputs", '{"regex": "("}'),
    ],
)  # fmt: skip
def test_a_bad_value_gets_a_400_that_names_its_field(router, field, value):
    fields = {"prompt": '"a"', field: value}
    body = "{" + ", ".join(f'"{name}": {text}' for name, text in fields.items()) + "}"
    response = router.http.post(COMPLETE, content=body)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["param"].startswith(field)
    assert field in error["message"] or "prompts" in error["message"]
    assert not router.fleet.requests


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"{", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b"[" * 100_000, b"{}"]
)
def test_a_malformed_body_gets_a_400(router, body):
    response = router.http.post(COMPLETE, content=body)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


def test_a_body_over_the_limit_gets_a_413(router):
    body = b" " * limits.MAX_BODY_BYTES + b"{}"
    for content in (body, iter([body])):  # with a length, and chunked
        response = router.http.post(COMPLETE, content=content)
        assert response.status_code == 413
        assert str(limits.MAX_BODY_BYTES) in response.json()["error"]["message"]


def test_a_body_that_would_be_slow_to_parse_gets_a_413(router):
    assert "JSON values" in router.refusal(COMPLETE, 413, prompt="a", unknown=[[]] * 300_000)["message"]
    # Punctuation inside strings is free, wherever their escapes fall.
    router.post(COMPLETE, prompt="a", unknown=['\\"[[[[' * 500_000 + "\\", "[" * 300_000])
    router.refusal(COMPLETE, 413, prompt="a", first='\\"' * 200_000 + "\\", unknown=[{}] * 300_000)


def test_large_bodies_cannot_queue_without_bound(router, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WAITING_BODY_BYTES", 300_000)
    body = {"prompt": "a", "unknown": "x" * 200_000}
    begun, may_end, encode = (
        threading.Event(),
        threading.Event(),
        router.backend.model.tokenizer.encode,
    )

    def slow_encode(text, **options):
        if text == "slow":
            begun.set()
            may_end.wait(60)
        return encode(text, **options)

    monkeypatch.setattr(router.backend.model.tokenizer, "encode", slow_encode)
    with ThreadPoolExecutor() as threads:
        first = threads.submit(router.post, COMPLETE, **body | {"prompt": "slow"})
        assert begun.wait(60)
        for path in (COMPLETE, "/tokenize"):
            router.refusal(path, 429, **body)
        router.post(COMPLETE, prompt="a")
        may_end.set()
        first.result()
    router.post(COMPLETE, **body)


def test_what_vllm_lets_pass(agent):
    tool = {"function": {"name": "天气"}}
    agent.post(CHATS, messages=CHAT, max_tokens=9.0, top_k=4.0, tools=[tool], cache_salt="s" * 1024)
    assert (agent.last_params.max_tokens, agent.last_params.top_k) == (9, 4)
    assert "天气" in agent.last_prompt


def test_responses_does_not_ignore_what_would_change_its_answer(router):
    wrong = {
        "max_tokens": 5,
        "n": 2,
        "response_format": {"type": "json_object"},
        "conversation": "conv_1",
    }
    for name, value in wrong.items():
        assert router.refusal("/v1/responses", input="a", **{name: value})["param"] == name
    router.post("/v1/responses", input="a", guided_regex="a+", include=["reasoning.encrypted_content"])
    assert router.last_params.grammar


def test_another_model_is_not_found(router):
    assert router.refusal(COMPLETE, 404, prompt="a", model="gpt-4")["code"] == "model_not_found"
    assert router.http.get(f"/v1/models/{MODEL}").json()["max_model_len"] == 2048
    assert router.http.get("/v1/models/other").status_code == 404


def test_an_overflow_is_refused_with_both_counts_before_any_event(router):
    error = router.refusal(COMPLETE, prompt=[5] * 3000, stream=True)
    assert error["code"] == "context_length_exceeded"
    assert "3000" in error["message"]
    assert "2048" in error["message"]
    router.refusal(COMPLETE, prompt=[5] * 2000, max_tokens=49)
    router.post(COMPLETE, prompt=[5] * 2000, max_tokens=48)
    assert "10000000 characters" in router.refusal(COMPLETE, prompt="word " * 2_000_000)["message"]


def test_what_a_pool_cannot_hold_is_refused_and_the_default_length_fits(router, monkeypatch):
    monkeypatch.setattr(router.fleet, "known_limits", FleetLimits(max_model_len=2048, capacity_tokens=64))
    assert "--kv-cache-size" in router.refusal(COMPLETE, prompt=[5] * 60, max_tokens=6)["message"]
    router.post(COMPLETE, prompt=[5] * 60, max_tokens=5)
    prompt_tokens = router.post(CHATS, messages=CHAT)["usage"]["prompt_tokens"]
    assert prompt_tokens + router.last_params.max_tokens == 65


def test_prompts_have_the_ids_that_transformers_gives(router):
    tokenizer = build_tokenizer(adds_bos=True)
    router.post(CHATS, messages=CHAT)
    expected = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert router.fleet.requests[-1].prompt_ids == expected
    assert expected.count(BOS_ID) == 1
    assert router.post("/tokenize", messages=CHAT)["tokens"] == expected
    router.post(COMPLETE, prompt="Grüße")
    assert router.fleet.requests[-1].prompt_ids == tokenizer("Grüße")["input_ids"]
    tokens = router.post("/tokenize", prompt="Grüße", add_special_tokens=False)["tokens"]
    assert router.post("/detokenize", tokens=tokens) == {"prompt": "Grüße"}


def test_parts_and_roles_become_the_plain_form(router):
    router.post(CHATS, messages=[{"role": "system", "content": "a\nb"}, *CHAT])
    plain = router.last_prompt
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    router.post(CHATS, messages=[{"role": "developer", "content": parts}, *CHAT])
    assert router.last_prompt == plain


@pytest.mark.parametrize(
    ("messages", "param"),
    [
        ([], "messages"),
        ([{"content": "a"}], "messages[0].role"),
        ([{"role": "a wizard\n", "content": "a"}], "messages[0].role"),
        ([{"role": "user"}], "messages[0].content"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], "messages[0].content[0]"),
    ],
)
def test_bad_messages_are_refused(router, messages, param):
    assert router.refusal(CHATS, messages=messages)["param"] == param


def test_earlier_calls_and_reasoning_reach_the_template(agent, router):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Köln"}'}}
    turn = {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [call]}
    messages = [*CHAT, turn, {"role": "tool", "tool_call_id": "1", "content": "rain"}]
    agent.post(CHATS, messages=messages, tools=[WEATHER])
    expected = '<think>Hm.</think><tool_call>{"name": "weather", "arguments": {"city": "Köln"}}</tool_call>'
    assert expected in agent.last_prompt
    assert json.dumps([WEATHER]) in agent.last_prompt
    # This template knows nothing of tools, and they must not be lost.
    router.post(CHATS, messages=messages, tools=[WEATHER])
    assert '"required":["city","days"]' in router.last_prompt
    assert '{"name": "weather", "arguments": {"city": "Köln"}}' in router.last_prompt
    assert "None" not in agent.last_prompt + router.last_prompt


def test_template_arguments(agent):
    agent.post(CHATS, messages=CHAT, chat_template_kwargs={"enable_thinking": False})
    assert agent.last_prompt.endswith("</think>\n\n")
    agent.post(CHATS, messages=[*CHAT, {"role": "assistant", "content": "Well"}], continue_final_message=True)
    assert agent.last_prompt.endswith("assistant\nWell")
    agent.refusal(CHATS, messages=CHAT, chat_template_kwargs={"chat_template": "{{ 1 }}"})
    agent.refusal(CHATS, messages=CHAT, chat_template="{{ 1 }}")


def test_a_call_that_was_cut_short_can_be_sent_back(agent):
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Kö'}}
    agent.post(CHATS, messages=[*CHAT, {"role": "assistant", "tool_calls": [call]}, *CHAT], tools=[])
    assert "Kö" in agent.last_prompt


def test_a_reply_too_large_to_hold_is_refused(router):
    error = router.refusal(COMPLETE, prompt=[[5] * 2000] * 2, n=128, echo=True, logprobs=20)
    assert str(limits.MAX_LOGPROBS) in error["message"]


def test_tokenize_has_a_limit(router, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TOKENIZED", 1000)
    assert "1000 tokens" in router.refusal("/tokenize", prompt="word " * 300_000)["message"]


def test_a_template_that_wants_short_ids_and_text_arguments_and_lists_no_tool(folder):
    template = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
        "{% if c.id | length != 9 %}{{ raise_exception('Ids have nine characters.') }}{% endif %}"
        "{{ '[TOOL_CALLS]' + c.function.arguments }}{% endfor %}{% endfor %}"
    )
    call = {"id": "call_0123456789", "function": {"name": "weather", "arguments": '{"days": 2}'}}
    with Router(folder, chat_template=template) as router:
        router.post(CHATS, messages=[*CHAT, {"role": "assistant", "tool_calls": [call]}], tools=[WEATHER])
        assert '[TOOL_CALLS][{"name": "TOOL_NAME"' in router.last_prompt
        assert router.last_prompt.endswith('Hi[TOOL_CALLS]{"days": 2}')
