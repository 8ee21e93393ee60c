"""What a chat template supports, and polyfills for the messages that it would drop or refuse."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from kvrelay_router.errors import RequestError
from kvrelay_router.inputs.bodies import Tool
from kvrelay_router.outputs.tool_parsers.format import ToolFormat
from kvrelay_router.tokenizer import Tokenizer

_SIGN = "kv_probe"
_USER = {"role": "user", "content": "Hi"}
_ASSISTANT = {"role": "assistant", "content": "Hello"}
_CALL_ID = "abcdefghi"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}


@dataclass(frozen=True, slots=True)
class TemplateCapabilities:
    lists_tools: bool
    lists_bare_tools: bool  # with neither description nor parameters
    takes_object_arguments: bool
    takes_text_arguments: bool
    takes_parallel_calls: bool
    takes_results: bool
    takes_developer: bool
    takes_system: bool
    takes_second_system: bool
    takes_late_system: bool


@functools.cache
def template_capabilities(tokenizer: Tokenizer, template: str, with_tools: bool) -> TemplateCapabilities:
    tool = {"name": "look", "description": "Looks.", "parameters": _PARAMETERS}

    def render(*messages: dict[str, Any], function: dict[str, Any] = tool) -> str:
        options = {"tools": [{"type": "function", "function": function}]} if with_tools else {}
        try:
            return tokenizer.render_chat(template, list(messages), options)
        except RequestError:
            return ""

    def calling(*arguments: Any) -> dict[str, Any]:
        functions = [{"name": "look", "arguments": given} for given in arguments]
        calls = [{"id": _CALL_ID, "type": "function", "function": function} for function in functions]
        return {"role": "assistant", "content": "", "tool_calls": calls}

    signed = {"key": _SIGN}
    as_object = render(_USER, calling(signed))
    takes_objects = _SIGN in as_object and str(signed) not in as_object
    takes_text = _SIGN in render(_USER, calling(json.dumps(signed)))
    arguments = signed if takes_objects else json.dumps(signed)
    result = {"role": "tool", "tool_call_id": _CALL_ID, "content": "kv_result"}
    system = {"role": "system", "content": _SIGN}
    return TemplateCapabilities(
        lists_tools=_SIGN in render(_USER, function=tool | {"name": _SIGN}),
        lists_bare_tools=_SIGN in render(_USER, function={"name": _SIGN}),
        takes_object_arguments=takes_objects,
        takes_text_arguments=takes_text,
        takes_parallel_calls=render(_USER, calling(arguments, arguments)).count(_SIGN) == 2,
        takes_results="kv_result" in render(_USER, calling(arguments), result),
        takes_developer="developer" in template and _SIGN in render(system | {"role": "developer"}, _USER),
        takes_system=_SIGN in render(system, _USER),
        takes_second_system=render(system, system, _USER).count(_SIGN) == 2,
        takes_late_system=render(system, _USER, _ASSISTANT, system, _USER).count(_SIGN) == 2,
    )


Turn = dict[str, Any]  # a message, as a template gets it

_BARE_TOOL = {"description": "", "parameters": {"type": "object", "properties": {}}}


def fit_tools(tools: Sequence[Tool], caps: TemplateCapabilities) -> list[dict[str, Any]]:
    listed = msgspec.to_builtins(tools)
    if not caps.lists_bare_tools:
        for tool in listed:
            tool["function"] |= {
                key: value for key, value in _BARE_TOOL.items() if key not in tool["function"]
            }
    return listed


def with_tools_described(turns: list[Turn], tools: Sequence[Tool], form: ToolFormat) -> list[Turn]:
    listing = "\n".join(msgspec.json.encode(tool.function).decode() for tool in tools)
    example = form.write_calls([("TOOL_NAME", "JSON_OBJECT")])
    instructions = f"You can call these tools:\n{listing}\n\nTo call one, write:\n{example}"
    if turns[0]["role"] == "system":
        return [turns[0] | {"content": f"{turns[0]['content']}\n\n{instructions}"}, *turns[1:]]
    return [{"role": "system", "content": instructions}, *turns]


def fit_turns(turns: list[Turn], caps: TemplateCapabilities, form: ToolFormat) -> list[Turn]:
    groups: list[list[Turn]] = []  # each becomes one turn
    is_leading, was_recast = True, False
    for turn in turns:
        if "tool_calls" in turn:
            _fit_calls(turn, caps, form)
        role = turn["role"]
        is_leading = is_leading and role == "system"
        if role == "system":
            is_recast = not (caps.takes_system if is_leading else caps.takes_late_system)
        else:
            is_recast = role == "tool" and not caps.takes_results
        if is_recast:
            text = (
                f"<tool_response>\n{turn['content']}\n</tool_response>" if role == "tool" else turn["content"]
            )
            turn = {"role": "user", "content": text}
        # Many templates insist that users and assistants alternate.
        joins = is_recast or was_recast or (is_leading and not caps.takes_second_system)
        if joins and groups and groups[-1][0]["role"] == turn["role"]:
            groups[-1].append(turn)
        else:
            groups.append([turn])
        was_recast = is_recast
    return [group[0] | {"content": "\n\n".join(turn["content"] for turn in group)} for group in groups]


def _fit_calls(turn: Turn, caps: TemplateCapabilities, form: ToolFormat) -> None:
    calls = [call["function"] for call in turn["tool_calls"]]
    takes_calls = caps.takes_object_arguments or caps.takes_text_arguments
    if not takes_calls or (len(calls) > 1 and not caps.takes_parallel_calls):
        del turn["tool_calls"]
        written = form.write_calls([(call["name"], _as_text(call["arguments"])) for call in calls])
        turn["content"] = f"{turn['content']}\n{written}" if turn["content"] else written
        return
    for call in calls:
        if not caps.takes_object_arguments:
            call["arguments"] = _as_text(call["arguments"])
        elif isinstance(call["arguments"], str) and not caps.takes_text_arguments:
            call["arguments"] = {}  # they are not JSON, and one bad call must not end a conversation for good


def _as_text(arguments: dict[str, Any] | str) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
