"""Says in another way what a chat template would drop or refuse. What it takes is left as it is."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec

from kvrelay_router.inputs.bodies import Tool
from kvrelay_router.inputs.template_habits import TemplateHabits
from kvrelay_router.outputs.tool_parsers.format import ToolFormat

Turn = dict[str, Any]  # a message, as a template gets it

_BARE_TOOL = {"description": "", "parameters": {"type": "object", "properties": {}}}


def fit_tools(tools: Sequence[Tool], habits: TemplateHabits) -> list[dict[str, Any]]:
    listed = msgspec.to_builtins(tools)
    if not habits.lists_bare_tools:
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


def fit_turns(turns: list[Turn], habits: TemplateHabits, form: ToolFormat) -> list[Turn]:
    groups: list[list[Turn]] = []  # each becomes one turn
    is_leading, was_recast = True, False
    for turn in turns:
        if "tool_calls" in turn:
            _fit_calls(turn, habits, form)
        role = turn["role"]
        is_leading = is_leading and role == "system"
        if role == "system":
            is_recast = not (habits.takes_system if is_leading else habits.takes_late_system)
        else:
            is_recast = role == "tool" and not habits.takes_results
        if is_recast:
            text = (
                f"<tool_response>\n{turn['content']}\n</tool_response>" if role == "tool" else turn["content"]
            )
            turn = {"role": "user", "content": text}
        # Many templates insist that users and assistants alternate.
        joins = is_recast or was_recast or (is_leading and not habits.takes_second_system)
        if joins and groups and groups[-1][0]["role"] == turn["role"]:
            groups[-1].append(turn)
        else:
            groups.append([turn])
        was_recast = is_recast
    return [group[0] | {"content": "\n\n".join(turn["content"] for turn in group)} for group in groups]


def _fit_calls(turn: Turn, habits: TemplateHabits, form: ToolFormat) -> None:
    calls = [call["function"] for call in turn["tool_calls"]]
    takes_calls = habits.takes_object_arguments or habits.takes_text_arguments
    if not takes_calls or (len(calls) > 1 and not habits.takes_parallel_calls):
        del turn["tool_calls"]
        written = form.write_calls([(call["name"], _as_text(call["arguments"])) for call in calls])
        turn["content"] = f"{turn['content']}\n{written}" if turn["content"] else written
        return
    for call in calls:
        if not habits.takes_object_arguments:
            call["arguments"] = _as_text(call["arguments"])
        elif isinstance(call["arguments"], str) and not habits.takes_text_arguments:
            call["arguments"] = {}  # they are not JSON, and one bad call must not end a conversation for good


def _as_text(arguments: dict[str, Any] | str) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
