"""The fields that vLLM adds to OpenAI's requests and replies."""

import importlib.metadata

import pytest
from transformers import AutoTokenizer

from testing.checkpoints import CHAT_TEMPLATE, EOS, TOKENIZER_SIZE
from testing.servers import wait_until
from tests.router.harness import CHAT, Router

CHATS, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@pytest.mark.parametrize(("path", "body"), [(CHATS, {"messages": CHAT}), (COMPLETIONS, {"prompt": "Hi"})])
def test_stop_reason_names_the_clients_stop(router, path, body):
    router.say("one two")
    last = router.encode("one two")[-1]
    cases = [({}, None), ({"stop": ["x", "e t"]}, "e t"), ({"stop_token_ids": [last]}, last)]
    for fields, reason in [*cases, ({"stop": "two", "max_tokens": 1}, None)]:
        assert router.post(path, **body, **fields)["choices"][0]["stop_reason"] == reason
        assert router.events(path, **body, **fields)[-1]["choices"][0]["stop_reason"] == reason


def test_what_was_not_asked_for_is_null(router):
    chat, completion = router.post(CHATS, messages=CHAT), router.post(COMPLETIONS, prompt="Hi")
    for holder, names in [
        (chat, ["prompt_token_ids", "prompt_logprobs", "prompt_text", "kv_transfer_params", "metrics"]),
        (chat["choices"][0], ["token_ids", "routed_experts"]),
        (chat["choices"][0]["message"], ["reasoning", "function_call"]),
        (completion, ["kv_transfer_params", "ec_transfer_params", "metrics"]),
        (completion["choices"][0], ["token_ids", "prompt_token_ids", "prompt_logprobs", "routed_experts"]),
    ]:
        assert [holder[name] for name in names] == [None] * len(names)


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 3}, slice(-3, None)),
        ({"truncate_prompt_tokens": 3, "truncation_side": "right"}, slice(3)),
        ({"truncate_prompt_tokens": -1, "max_tokens": 48}, slice(-2000, None)),
    ],
)
def test_a_prompt_that_is_too_long_can_be_truncated(router, fields, kept):
    prompt = [10 + index % 200 for index in range(3000)]
    reply = router.post(COMPLETIONS, prompt=prompt, return_token_ids=True, **fields)
    assert reply["choices"][0]["prompt_token_ids"] == prompt[kept]
    messages = [{"role": "user", "content": "Q" * 3000}]
    reply = router.post(CHATS, messages=messages, return_token_ids=True, **fields)
    assert reply["prompt_token_ids"] == router.post("/tokenize", messages=messages)["tokens"][kept]


@pytest.mark.parametrize("count", [2, 4, 5, 6])
def test_truncation_keeps_the_bos_as_transformers_does(router, folder, count):
    tokenizer = AutoTokenizer.from_pretrained(folder, truncation_side="left")
    reply = router.post(COMPLETIONS, prompt="QXZQ", truncate_prompt_tokens=count, return_token_ids=True)
    expected = tokenizer.encode("QXZQ", truncation=True, max_length=count)
    assert reply["choices"][0]["prompt_token_ids"] == expected
    assert expected[0] == tokenizer.bos_token_id


def test_echo_gives_the_prompt_as_truncated_or_the_assistants_last_message(router):
    router.say("!")
    cut = {"truncate_prompt_tokens": 2, "truncation_side": "left"}
    assert router.post(COMPLETIONS, prompt="QXZ", echo=True, **cut)["choices"][0]["text"] == "XZ!"
    begun = {"messages": [*CHAT, {"role": "assistant", "content": "Hello"}], "continue_final_message": True}
    reply = router.post(CHATS, **begun, echo=True, return_prompt_text=True)
    assert (reply["choices"][0]["message"]["content"], reply["prompt_text"]) == ("Hello!", router.last_prompt)
    assert router.post(CHATS, messages=CHAT, echo=True)["choices"][0]["message"]["content"] == "!"


def test_logprobs_can_name_tokens_by_id(router):
    body = {"max_tokens": 1, "return_tokens_as_token_ids": True}
    logprobs = router.post(COMPLETIONS, prompt="Hi", logprobs=2, **body)["choices"][0]["logprobs"]
    assert (logprobs["tokens"], [*logprobs["top_logprobs"][0]]) == (
        ["token_id:10"],
        ["token_id:10", "token_id:40"],
    )
    reply = router.post(CHATS, messages=CHAT, logprobs=True, top_logprobs=2, **body)
    (entry,) = reply["choices"][0]["logprobs"]["content"]
    assert [each["token"] for each in (entry, *entry["top_logprobs"])] == ["token_id:10"] * 2 + [
        "token_id:40"
    ]


def test_hidden_reasoning_is_counted_and_shows_nowhere(agent):
    agent.say("<think>QQQ</think>XZ")
    body = {"messages": CHAT, "include_reasoning": False, "logprobs": True, "return_token_ids": True}
    reply = agent.post(CHATS, **body)
    (choice,) = reply["choices"]
    assert (choice["message"]["content"], choice["message"]["reasoning"]) == ("XZ", None)
    assert (choice["logprobs"], choice["token_ids"]) == (None, None)
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] >= 3
    choices = [event["choices"][0] for event in agent.events(CHATS, **body)]
    assert "".join(choice["delta"].get("content", "") for choice in choices) == "XZ"
    assert not any(c["logprobs"] or c["token_ids"] or c["delta"].get("reasoning") for c in choices)


def test_a_budget_counts_the_reasoning_that_the_prompt_holds(agent):
    def budget(path, **body):
        agent.post(path, **{"thinking_token_budget": 10} | body)
        found = agent.last_params.thinking_budget
        return found and (found.num_tokens, found.start_tag)

    assert budget(CHATS, messages=CHAT) == (10, b"<think>")
    assert budget(CHATS, messages=CHAT, enable_thinking=True) == (9, b"")
    assert budget(CHATS, messages=CHAT, enable_thinking=False) is None
    assert budget(CHATS, messages=CHAT, thinking_token_budget=-1) is None
    assert budget(COMPLETIONS, prompt="<think>Q</think>X<think>QXZ") == (7, b"")
    assert budget(COMPLETIONS, prompt="<think>" + "Q" * 20) == (0, b"")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [TOKENIZER_SIZE]}, "allowed_token_ids"),
        ({"bad_words": [""]}, "bad_words[0]"),
        ({"bad_words": [f"{n}" + "Q" * 200 for n in range(50)]}, "bad_words"),
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
    ],
)
def test_a_bad_value_is_refused_by_name(router, fields, param):
    assert router.refusal(COMPLETIONS, prompt="Hi", **fields)["param"] == param


def test_bad_words_may_not_ban_every_allowed_token(router):
    refusal = router.refusal(CHATS, messages=CHAT, allowed_token_ids=router.encode("Q"), bad_words=["Q"])
    assert refusal["param"] == "bad_words"


def test_named_tokens_are_the_alternatives_beside_the_one_drawn(router):
    body = {"max_tokens": 1, "logprob_token_ids": [77, 10, 66], "return_tokens_as_token_ids": True}
    reply = router.post(CHATS, messages=CHAT, logprobs=True, top_logprobs=1, **body)
    (entry,) = reply["choices"][0]["logprobs"]["content"]
    assert [each["token"] for each in entry["top_logprobs"]] == ["token_id:10", "token_id:77", "token_id:66"]
    reply = router.post(COMPLETIONS, prompt=[5, 6], logprobs=1, echo=True, **body)
    assert [len(top or ()) for top in reply["choices"][0]["logprobs"]["top_logprobs"]] == [0, 1, 3]
    assert router.refusal(COMPLETIONS, prompt="Hi", **body)["param"] == "logprob_token_ids"


def test_the_flags_set_seeds_defaults_and_logprobs(folder, router):
    overrides = {"temperature": 0.25, "max_new_tokens": 2}
    flags = {
        "seed": 7,
        "max_logprobs": -1,
        "logprobs_mode": "raw_logits",
        "override_generation_config": overrides,
    }
    runs = []
    for _ in range(2):
        with Router(folder, **flags) as flagged:
            assert flagged.post(CHATS, messages=CHAT, max_tokens=9)["usage"]["completion_tokens"] == 2
            flagged.post(COMPLETIONS, prompt="Hi", logprobs=-1)
            runs.append([request.params for request in flagged.fleet.requests])
            too_many = flagged.refusal(COMPLETIONS, prompt=[5] * 2000, n=128, prompt_logprobs=40)
            assert too_many["param"] == "prompt_logprobs"
    plain, scored = runs[0]
    assert (runs[0] == runs[1], plain.seed != scored.seed) == (True, True)
    assert (plain.temperature, plain.version) == (0.25, 0)  # any worker can take one without logprobs
    assert (scored.logprobs, scored.logprobs_mode, scored.version) == (TOKENIZER_SIZE, "raw_logits", 1)
    for count in (21, -1):
        assert "--max-logprobs" in router.refusal(COMPLETIONS, prompt="Hi", logprobs=count)["message"]


def test_the_informational_routes(router):
    assert router.http.get("/version").json() == {"version": importlib.metadata.version("kvrelay")}
    assert [router.http.request(method, "/ping").status_code for method in ("GET", "POST")] == [200, 200]
    info = router.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["add_bos_token"], info["chat_template"]) == (EOS, True, CHAT_TEMPLATE)
    names = router.post("/tokenize", prompt=" Q", add_special_tokens=False, return_token_strs=True)[
        "token_strs"
    ]
    assert names == ["Ġ", "Q"]

    router.fleet.hold_at = 1
    with router.http.stream("POST", COMPLETIONS, json={"prompt": "Hi", "n": 2, "stream": True}):
        assert router.http.get("/load").json() == {"server_load": 1}
    wait_until(lambda: router.http.get("/load").json() == {"server_load": 0}, "the load to fall")


def test_flags_can_name_tokens_by_id_and_force_usage(folder):
    with Router(folder, return_tokens_as_token_ids=True, enable_force_include_usage=True) as flagged:
        body = {"prompt": "Hi", "logprobs": 0, "max_tokens": 1}
        first, last = flagged.events(COMPLETIONS, **body)
        assert first["choices"][0]["logprobs"]["tokens"] == ["token_id:10"]
        assert first["usage"]["completion_tokens"] == last["usage"]["completion_tokens"] == 1
        reply = flagged.post(COMPLETIONS, **body, return_tokens_as_token_ids=False)
        assert reply["choices"][0]["logprobs"]["tokens"] != ["token_id:10"]


def test_a_batch_has_the_choices_of_each_conversation(router):
    conversations = [CHAT, [{"role": "user", "content": "Other"}]]
    reply = router.post(f"{CHATS}/batch", messages=conversations, n=2, bad_words=["QX"])
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]
    prompts = [router.post("/tokenize", messages=messages)["tokens"] for messages in conversations]
    assert [list(request.prompt_ids) for request in router.fleet.requests] == prompts
    assert all(request.params.bad_words for request in router.fleet.requests)
    for fields in ({"stream": True}, {"prompt_logprobs": 0}):
        assert router.refusal(f"{CHATS}/batch", messages=conversations, **fields)["param"] in fields
    assert router.refusal(f"{CHATS}/batch", messages=CHAT)["param"] == "messages[0]"


def test_an_invocation_is_a_chat_or_a_completion(router):
    assert router.post("/invocations", messages=CHAT)["object"] == "chat.completion"
    assert router.post("/invocations", prompt="Hi")["object"] == "text_completion"
    assert router.refusal("/invocations")["param"] == "messages"


def test_a_boolean_may_be_in_quotes(router):
    router.post(CHATS, messages=CHAT, logprobs="true", stream="false", stop="true")
    assert router.last_params.logprobs == 0
