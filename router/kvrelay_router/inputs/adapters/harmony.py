"""Makes gpt-oss's chat template write a conversation as OpenAI's harmony library does."""

import re
from typing import Any

from kvrelay_router.inputs.adapters.chat import Chat, Turn
from kvrelay_router.inputs.adapters.harmony_tools import namespace_of

SIGN = "<|channel|>analysis"

_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
# Patterns in the published template, each with what replaces it.
_MENDS = {
    # It puts a tool's result in quotes, and escapes it.
    r"message\.content\|tojson": "message.content",
    # It leaves out the fields of a list's items, and fails on an enum whose default is not a string.
    r'render_tool_namespace\("functions", tools\)': r"tools_namespace or \g<0>",
    # It refuses an answer that quotes a header, which is tokenised as text here.
    r'\{\{- raise_exception\("You have passed a message containing.*\}\}': "",
    # It drops instructions that come after the first message.
    r"\{%- elif message\.role == 'user' -%\}": (
        "{%- elif message.role == 'system' -%}"
        r"{{- '<|start|>developer<|message|># Instructions\\n\\n' + message.content + '<|end|>' }}\g<0>"
    ),
    # It takes the text beside a call for analysis, and refuses a message that has both.
    r"\{%- if message\.content and message\.thinking %\}\s*.*\s*\{%- elif message\.content and .*\s*.*\s*"
    r"\{%- elif (message\.thinking .*\s*.*\s*\{%- endif %\})": (
        r"{%- if \1{%- if message.content %}"
        "{{- '<|start|>assistant<|channel|>commentary<|message|>' + message.content + '<|end|>' }}"
        "{%- endif %}"
    ),
}


def mended(template: str) -> str:
    """Any other family's template is returned as it is."""
    for pattern, replacement in _MENDS.items() if SIGN in template else ():
        template = re.sub(pattern, replacement, template)
    return template


def adapt(chat: Chat) -> Chat:
    """The model always reasons, at one of three efforts, so a request for none gets the least."""
    variables = chat.variables
    effort = variables.get("reasoning_effort") or (
        "low" if variables.get("enable_thinking") is False else "medium"
    )
    turns = [turn | {"thinking": turn["reasoning"]} if "reasoning" in turn else turn for turn in chat.turns]
    added = {
        "reasoning_effort": _EFFORTS.get(str(effort), effort),
        "tools_namespace": namespace_of(chat.tools),
    }
    return Chat(_one_call_a_turn(turns), chat.tools, variables | added)


def _one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """The template writes only a message's first call, and names a result after the latest call."""
    split: list[Turn] = []
    unwritten: list[dict[str, Any]] = []  # calls that wait for their results
    said: Turn = {}  # the text and reasoning that came with them, which go before whichever is written first

    def write_call(call_id: str | None = None) -> None:
        place = next((place for place, call in enumerate(unwritten) if call["id"] == call_id), 0)
        split.append({"role": "assistant", "content": ""} | said | {"tool_calls": [unwritten.pop(place)]})
        said.clear()

    for turn in turns:
        if unwritten and turn["role"] == "tool":
            write_call(turn.get("tool_call_id"))
        while unwritten and turn["role"] != "tool":
            write_call()
        if "tool_calls" in turn:
            unwritten, said = list(turn["tool_calls"]), dict(turn)
        else:
            split.append(turn)
    while unwritten:
        write_call()
    return split
