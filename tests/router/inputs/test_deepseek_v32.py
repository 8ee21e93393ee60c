"""DeepSeek-V3.2 has no chat template of its own."""

import json

import pytest

from testing.checkpoints import EOS_ID, build_tokenizer
from tests.router.harness import CHAT, WEATHER, Router, write_model_folder


def spelled(text):
    return text.replace("|", "\uff5c").replace("~", "\u2581")


BOS, EOS, USER = map(spelled, ["<|begin~of~sentence|>", "<|end~of~sentence|>", "<|User|>"])
ASSISTANT, DSML = spelled("<|Assistant|>"), spelled("|DSML|")
CALL = (
    f'\n\n<{DSML}function_calls>\n<{DSML}invoke name="weather">\n'
    f'<{DSML}parameter name="city" string="true">Oslo</{DSML}parameter>\n'
    f'<{DSML}parameter name="days" string="false">2</{DSML}parameter>\n'
    f"</{DSML}invoke>\n</{DSML}function_calls>"
)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    folder, tokenizer = write_model_folder(tmp_path_factory.mktemp("deepseek")), build_tokenizer()
    tokenizer.add_tokens([BOS, EOS, USER, ASSISTANT, DSML, "<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").unlink()
    config = {"model_type": "deepseek_v32", "vocab_size": len(tokenizer), "eos_token_id": EOS_ID}
    (folder / "config.json").write_text(json.dumps(config))
    with Router(folder) as router:
        yield router


def test_a_chat_drops_earlier_reasoning_and_a_users_delimiters_stay_text(deepseek):
    earlier = {"role": "assistant", "content": "Yes", "reasoning": "Hm"}
    messages = [{"role": "system", "content": "Help."}, *CHAT, earlier, {"role": "user", "content": USER}]
    deepseek.post("/v1/chat/completions", messages=messages, max_tokens=1)
    turns = f"{USER}Hi{ASSISTANT}</think>Yes{EOS}{USER}{USER}{ASSISTANT}</think>"
    assert deepseek.last_prompt == f"{BOS}Help.{turns}"
    assert deepseek.fleet.requests[-1].prompt_ids.count(*deepseek.encode(USER)) == 2


def test_a_call_is_read_and_written_back_as_the_model_gave_it(deepseek):
    deepseek.say(f"Hm</think>{CALL}")
    request = {"tools": [WEATHER], "chat_template_kwargs": {"thinking": True}}
    message = deepseek.post("/v1/chat/completions", messages=CHAT, **request)["choices"][0]["message"]
    first_prompt, (call,) = deepseek.last_prompt, message["tool_calls"]
    assert first_prompt.endswith(
        f"{json.dumps(WEATHER['function'])}\n</functions>\n{USER}Hi{ASSISTANT}<think>"
    )
    assert (message["reasoning"], json.loads(call["function"]["arguments"])) == (
        "Hm",
        {"city": "Oslo", "days": 2},
    )
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Rain"}
    deepseek.post("/v1/chat/completions", messages=[*CHAT, message, result], max_tokens=1, **request)
    results = "\n\n<function_results>\n<result>Rain</result>\n</function_results>\n\n<think>"
    assert deepseek.last_prompt == f"{first_prompt}Hm</think>{CALL}{EOS}{results}"
