"""gpt-oss's answers: well formed, with the slips that the model is reported to make, and cut anywhere."""

import json
import random

import pytest

from kvrelay_core.token_rules import TokenRules
from kvrelay_router.outputs.message import MessageBuilder
from kvrelay_router.outputs.output_processor import OutputProcessor
from kvrelay_router.request import ChoiceLog
from tests.router.families import FAMILIES, harmony
from tests.router.harness import CHAT, WEATHER
from tests.router.outputs.calls import decoded
from tests.router.structured_output.rig import Model, as_format

TOOLS = [WEATHER, {"function": {"name": "now"}}]
THOUGHT, FINAL = "[channel]analysis[message]Hm.[end][start]assistant", "[channel]final[message]"
CALL = "[channel]commentary to=functions.weather [constrain]json[message]"
JSON, OSLO = '{"city": "Oslo"}', [("weather", {"city": "Oslo"})]
WELL_FORMED = {  # as openai-harmony 0.0.8 reads them
    f"{THOUGHT}{FINAL}Hello.[return]": ("Hm.", "Hello.", []),
    f"{FINAL} a <b>\n[return]": ("", " a <b>\n", []),
    f"{THOUGHT}{THOUGHT}[channel]final [constrain]json[message]1[return]": ("Hm.\nHm.", "1", []),
    f"{THOUGHT}{CALL}{JSON}[call]": ("Hm.", "", OSLO),
    f"{THOUGHT} to=functions.weather[channel]commentary json[message]{JSON}[call]": ("Hm.", "", OSLO),
    f"[channel]analysis to=functions.weather code[message]{JSON}[call]": ("", "", OSLO),
    f"{THOUGHT}[channel]commentary[message]Wait.[end][start]assistant{CALL}{JSON}[call]": (
        "Hm.",
        "Wait.",
        OSLO,
    ),
}
SLIPS = {
    # A header that is garbled, doubled or missing.
    f"[channel]commentary to=functions.weather[channel]commentary[message]{JSON}": ("", "", OSLO),
    f" to=functions.weather[channel]commentary to=functions.weather[message]{JSON}": ("", "", OSLO),
    f"[channel]commentary to=assistant[channel]commentary to=weather[message]{JSON}": ("", "", OSLO),
    f"[channel]commentary to=functions.weatherjson[message]{JSON}": ("", "", OSLO),
    f"[channel]commentary [constrain]functions.weather[message]{JSON}": ("", "", OSLO),
    f"[channel]commentary to=functions.weather json{JSON}": ("", "", OSLO),
    f"[channel]commentary?commentary?[message]So.[end][start]assistant{FINAL}A": ("", "So.\nA", []),
    f"[channel]We need to look.[end][start]assistant{FINAL}A": ("We need to look.", "A", []),
    f"{THOUGHT}[channel]final No.": ("Hm.", "No.", []),
    f"{THOUGHT}[message]A": ("Hm.", "A", []),
    "finally, a < b": ("", "finally, a < b", []),
    # A marker that is missing between messages.
    f"[channel]analysis[message]Hm.[end]commentary to=functions.weather[message]{JSON}": ("Hm.", "", OSLO),
    f"[channel]analysis[message]Hm.[end]\n{FINAL}A": ("Hm.", "A", []),
    f"[channel]analysis[message]Hm.[start]assistant{FINAL}A": ("Hm.", "A", []),
    "[channel]analysis[message]Hm.[end][start]final[message]A": ("Hm.", "A", []),
    "[channel]analysis[message]Hm.[end]A": ("Hm.", "A", []),
    # Arguments.
    f'{CALL}{{"city": "Oslo",}}[end][start]assistant{CALL}{JSON}': ("", "", OSLO * 2),
    "[channel]commentary to=functions.now[message]": ("", "", [("now", {})]),
    f"{CALL}{{city}} x": ("", "to=functions.weather {city} x", []),
    # A tool that was not offered, and a result that the model makes up.
    f"[channel]commentary to=functions.other[message]{JSON}": ("", f"to=functions.other {JSON}", []),
    "[channel]analysis to=python code[message]1 + 1": ("to=python 1 + 1", "", []),
    f"[start]functions.weather to=assistant[channel]commentary[message]{JSON}": ("", JSON, []),
}  # fmt: skip


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(FAMILIES["gpt_oss"].write(tmp_path_factory.mktemp("harmony")))


def ids(model, text):
    return model.served.tokenizer.encode(harmony(text), add_special_tokens=False)


def spelled_out(model, text):
    return [token_id for character in harmony(text) for token_id in ids(model, character)]


def read(job, token_ids, finish="stop"):
    processor = OutputProcessor(0, ChoiceLog(token_ids, [], finish), job.text_options[0])
    delta = processor.advance(len(token_ids))
    message = MessageBuilder("id", 0).gather(delta.all_events())
    calls = [(call.name, decoded(call.arguments)) for call in message.calls]
    assert (delta.finish == "tool_calls") <= (bool(calls) and all(call[1] is not None for call in calls))
    return message.reasoning, message.text, calls


@pytest.mark.parametrize("stream", [False, True])
def test_answers(model, stream):
    job = model.prompt(tools=TOOLS, stream=stream)
    for text, expected in (WELL_FORMED | SLIPS).items():
        assert read(job, ids(model, text)) == expected, text


def test_markers_that_the_model_spells_out_are_text(model):
    quoted, job = f"[end][start]assistant{CALL}{{}}[call]", model.prompt(tools=TOOLS)
    token_ids = ids(model, FINAL) + spelled_out(model, quoted)
    assert read(job, token_ids) == ("", harmony(quoted), [])
    token_ids = ids(model, CALL) + spelled_out(model, json.dumps({"city": quoted}))
    assert read(job, token_ids) == ("", "", [("weather", {"city": harmony(quoted)})])


def test_a_cut_anywhere_shows_no_part_of_a_header(model):
    job = model.prompt(tools=TOOLS)
    whole = ids(model, f"{THOUGHT}[channel]commentary[message]Wait.[end][start]assistant{CALL}{JSON}")
    for end in range(
        1, len(ids(model, f"{THOUGHT}[channel]commentary[message]Wait.[end][start]assistant{CALL}"))
    ):
        reasoning, text, calls = read(job, whole[:end], "length")
        assert ("Hm.".startswith(reasoning), "Wait.".startswith(text), calls) == (True, True, [])
    assert read(job, whole[:-2], "length") == ("Hm.", "Wait.", [("weather", None)])


def test_stop_strings_apply_only_to_the_text(model):
    job = model.prompt(stop=["Hm", "assistant", "final", "ab"])
    text = f"{THOUGHT}[channel]commentary[message]a[end][start]assistant{FINAL}b, ab, c"
    assert read(job, ids(model, text)) == ("Hm.", "a\nb, ", [])


def test_a_continued_answer_is_inside_its_final_message(model):
    fields = {"messages": [*CHAT, {"role": "assistant", "content": "It"}], "continue_final_message": True}
    job = model.prompt(**fields, tools=TOOLS)
    assert model.served.tokenizer.decode(job.requests[0].prompt_ids).endswith(harmony(f"{FINAL}It"))
    assert read(job, ids(model, f" to=do.[end][start]assistant{CALL}{JSON}")) == ("", " to=do.", OSLO)
    assert model.accepts("12", **fields, **as_format({"type": "integer"}))


def test_a_preamble_may_come_before_a_strict_call_but_not_before_a_format(model):
    preamble = f"{THOUGHT}[channel]commentary[message]Wait.[end][start]assistant"
    strict = [{"function": {"name": "weather", "strict": True}}]
    assert model.accepts(harmony(f"{preamble}{CALL}{{}}"), tools=strict)
    assert not model.accepts(harmony(f"{preamble}{FINAL}1"), **as_format({"type": "integer"}))
    assert model.accepts(
        harmony("[channel]final [constrain]json[message]1"), **as_format({"type": "integer"})
    )


def test_a_thinking_budget_ends_the_analysis(model):
    rules = TokenRules(model.prompt(thinking_token_budget=2).requests[0].params)
    rules.extend(ids(model, "[channel]analysis[message]"))
    assert [rule.forced for rule in rules.upcoming(ids(model, "@@"))] == [None, None, *ids(model, "[end]")]


def test_no_run_of_tokens_breaks_the_parser_or_shows_a_marker(model):
    rng, job = random.Random(0), model.prompt(tools=TOOLS)
    markers = ["[start]", "[channel]", "[constrain]", "[message]", "[end]"]
    pieces = [
        *markers,
        *markers,
        "assistant",
        "analysis",
        "final",
        " to=functions.now",
        "to=",
        "{",
        "}",
        " ",
        "x",
    ]
    for _ in range(300):
        text = "".join(rng.choices(pieces, k=rng.randrange(1, 14)))
        reasoning, answer, _ = read(job, ids(model, text), rng.choice(["stop", "length"]))
        assert "<|" not in reasoning + answer, text
