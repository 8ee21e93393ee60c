"""What a chat template does with each kind of message, found by trying it.

Templates drop what they do not know without a word, or refuse what OpenAI allows.
"""

import functools
import json
from dataclasses import dataclass
from typing import Any

from kvrelay_router.errors import RequestError
from kvrelay_router.outputs.tokenizer import Tokenizer

_SIGN = "kv_probe"
_USER = {"role": "user", "content": "Hi"}
_ASSISTANT = {"role": "assistant", "content": "Hello"}
_CALL_ID = "abcdefghi"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}


@dataclass(frozen=True, slots=True)
class TemplateHabits:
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
def template_habits(tokenizer: Tokenizer, template: str, with_tools: bool) -> TemplateHabits:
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
    return TemplateHabits(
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
