"""What comes back over HTTP."""

import json

import pytest

from testing.checkpoints import BOS_ID, EOS_ID, build_tokenizer
from tests.router.harness import AGENT_TEMPLATE, CHAT, Router

COMPLETE, CHATS = "/v1/completions", "/v1/chat/completions"
TEXT = 'The quick "fox", привет 🙂 ☃\n jumps.'


def streamed_texts(router, **body):
    events = router.events(COMPLETE, **({"prompt": "a", "max_tokens": 99} | body))
    return [event["choices"][0]["text"] for event in events], events[-1]["choices"][0]["finish_reason"]


def test_each_token_is_sent_before_the_next_exists(router):
    router.say("The quick brown")
    router.fleet.hold_at = 1
    with router.http.stream("POST", COMPLETE, json={"prompt": "a", "stream": True}) as response:
        lines = (line for line in response.iter_lines() if line.startswith("data: "))
        for token_id in router.fleet.script[:-1]:
            assert router.encode(json.loads(next(lines)[6:])["choices"][0]["text"]) == [token_id]
            router.fleet.hold_at += 1


def test_a_reply_is_its_stream_collected(router):
    router.say(TEXT)
    whole = router.post(CHATS, messages=CHAT, return_token_ids=True)
    assert whole["choices"][0]["message"]["content"] == TEXT
    assert whole["choices"][0]["token_ids"] == router.fleet.script
    assert whole["usage"]["completion_tokens"] == len(router.fleet.script)
    choices = [event["choices"][0] for event in router.events(CHATS, messages=CHAT)]
    assert "".join(choice["delta"].get("content", "") for choice in choices) == TEXT
    assert [choice["delta"].get("role") for choice in choices] == ["assistant"] + [None] * (len(choices) - 1)
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + ["stop"]


def test_a_cut_inside_a_character_decodes_as_transformers_does(router):
    router.say("☃☃")
    for max_tokens in range(1, len(router.fleet.script)):
        texts, finish = streamed_texts(router, max_tokens=max_tokens)
        assert "".join(texts) == build_tokenizer().decode(router.fleet.script[:max_tokens])
        assert finish == "length"


@pytest.mark.parametrize("tokens_per_step", [1, 50])
@pytest.mark.parametrize("stop", ['k "fo', "т 🙂", "The", "s."])
def test_no_part_of_a_stop_string_is_sent(router, stop, tokens_per_step):
    router.say(TEXT)
    router.fleet.tokens_per_step = tokens_per_step
    expected = TEXT.partition(stop)[0]
    texts, finish = streamed_texts(router, stop=[stop, "quickly", ""])
    assert ("".join(texts), finish) == (expected, "stop")
    body = {"prompt": "a", "max_tokens": 99, "stop": stop, "return_token_ids": True}
    whole = router.post(COMPLETE, include_stop_str_in_output=True, **body)
    token_ids, decode = whole["choices"][0]["token_ids"], router.backend.model.tokenizer.decode
    assert whole["choices"][0]["text"] == expected + stop
    assert stop in decode(token_ids)
    assert stop not in decode(token_ids[:-1])
    assert whole["usage"]["completion_tokens"] == len(token_ids)


def test_text_that_only_began_like_a_stop_string_is_sent_at_the_end(router):
    router.say(TEXT)
    assert "".join(streamed_texts(router, stop="jumps.!")[0]) == TEXT


def test_stop_strings_wait_for_min_tokens(router):
    router.say("a.b.c.")
    assert "".join(streamed_texts(router, stop=".", min_tokens=3)[0]) == "a.b"


def test_special_and_stop_tokens_have_no_text_unless_asked_for(router):
    first, second = router.encode("a!")
    router.fleet.script = [first, BOS_ID, second, EOS_ID]
    assert "".join(streamed_texts(router)[0]) == "a!"
    assert "".join(streamed_texts(router, skip_special_tokens=False)[0]) == "a<s>!"
    assert "".join(streamed_texts(router, stop_token_ids=[second])[0]) == "a"


def test_usage_comes_last_and_counts_the_prompt_once(router):
    *chunks, last = router.events(COMPLETE, prompt=[5, 6, 7], n=2, stream_options={"include_usage": True})
    assert all(chunk["usage"] is None for chunk in chunks)
    assert last["choices"] == []
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (3, 8)
    assert [c["choices"][0]["index"] for c in chunks if c["choices"][0]["finish_reason"]] == [0, 1]


def test_batched_prompts_are_numbered_prompt_by_prompt(router):
    reply = router.post(COMPLETE, prompt=["x", "y"], n=2, echo=True)
    assert [(c["index"], c["text"][0]) for c in reply["choices"]] == list(enumerate("xxyy"))


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt(router, max_tokens):
    router.say(" quick brown fox")
    body = {"prompt": "The ☃ dog", "echo": True, "logprobs": 2, "max_tokens": max_tokens}
    reply = router.post(COMPLETE, **body)
    choice, usage = reply["choices"][0], reply["usage"]
    logprobs = choice["logprobs"]
    assert (usage["completion_tokens"], choice["finish_reason"]) == (max_tokens, "length")
    assert logprobs["token_logprobs"] == [None] + [-0.5] * (usage["total_tokens"] - 1)
    assert [top and len(top) for top in logprobs["top_logprobs"]] == [None] + [2] * (
        usage["total_tokens"] - 1
    )
    for token, offset in zip(logprobs["tokens"][1:], logprobs["text_offset"][1:], strict=True):
        assert token.startswith("bytes:") or choice["text"].startswith(token, offset)
    chunks = [event["choices"][0] for event in router.events(COMPLETE, **body)]
    assert {key: [x for c in chunks for x in c["logprobs"][key]] for key in logprobs} == logprobs


def test_chat_logprobs_carry_the_bytes_of_the_text(router):
    router.say(TEXT)
    reply = router.post(CHATS, messages=CHAT, logprobs=True, top_logprobs=3, prompt_logprobs=1)
    entries = reply["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries[:-1]).decode() == TEXT
    assert {len(entry["top_logprobs"]) for entry in entries} == {3}
    prompt_ids = router.fleet.requests[-1].prompt_ids
    assert [entry and list(entry) for entry in reply["prompt_logprobs"]] == [None] + [
        [str(t)] for t in prompt_ids[1:]
    ]


def test_a_long_backlog_is_delivered_whole(router):
    router.fleet.script, router.fleet.tokens_per_step = router.encode("x"), 2000
    assert "".join(streamed_texts(router, max_tokens=2000)[0]) == "x" * 2000
    reply = router.post(COMPLETE, prompt=["a", "b"], max_tokens=2000, n=2)
    assert [choice["text"] for choice in reply["choices"]] == ["x" * 2000] * 4


@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [
        ("<think>\nQ: a\n\nb\n</think>\n\nYes.\n\nNo.", "\n\n", ("Q: a\n\nb", "Yes.")),
        ("<think>\nQ: a\n</think>Q: b", "Q:", ("Q: a", "")),
        ("<think>\na\n</think>b", "</think>", ("a\n", "")),
        (" Yes. Q: b", "Q:", (None, " Yes. ")),
        ("Yes. Q", "Q:", (None, "Yes. Q")),
    ],
)
def test_stop_strings_apply_after_the_reasoning(agent, text, stop, expected):
    agent.say(text)
    message = agent.post(CHATS, messages=CHAT, stop=stop)["choices"][0]["message"]
    assert (message.get("reasoning"), message["content"]) == expected


def test_only_a_prompt_that_is_scored_may_fill_the_context(router):
    prompt = [7] * router.fleet.known_limits.max_model_len
    assert router.post(COMPLETE, prompt=prompt, echo=True, max_tokens=0)["usage"]["completion_tokens"] == 0
    for body in ({"prompt": prompt, "max_tokens": 1}, {"prompt": [*prompt, 7], "max_tokens": 0}):
        assert router.refusal(COMPLETE, echo=True, **body)["code"] == "context_length_exceeded"


def test_reasoning_goes_on_from_wherever_the_prompt_leaves_it_open(folder):
    template = AGENT_TEMPLATE + "{% if add_generation_prompt %}<think>\nOkay,{% endif %}"
    begun = [*CHAT, {"role": "assistant", "content": "<think>\nOkay,"}]
    with Router(folder, chat_template=template) as router:
        router.say(" hm.\n</think>\n\nYes.")
        replies = [
            router.post(CHATS, messages=CHAT),
            router.post(CHATS, messages=begun, continue_final_message=True),
        ]
    messages = [reply["choices"][0]["message"] for reply in replies]
    assert [(m["reasoning"], m["content"]) for m in messages] == [("hm.", "Yes."), (" hm.", "Yes.")]
