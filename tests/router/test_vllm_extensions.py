"""The fields that vLLM adds to OpenAI's requests and replies."""

import pytest

from testing.checkpoints import TOKENIZER_SIZE
from tests.router.harness import CHAT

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
        (chat, ["prompt_token_ids", "prompt_logprobs", "prompt_text", "kv_transfer_params"]),
        (chat["choices"][0], ["token_ids"]),
        (chat["choices"][0]["message"], ["reasoning", "function_call"]),
        (completion["choices"][0], ["token_ids", "prompt_token_ids", "prompt_logprobs"]),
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


def test_echo_gives_the_prompt_as_truncated_or_the_assistants_last_message(router):
    router.say("!")
    assert (
        router.post(COMPLETIONS, prompt="QXZ", echo=True, truncate_prompt_tokens=2)["choices"][0]["text"]
        == "XZ!"
    )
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
