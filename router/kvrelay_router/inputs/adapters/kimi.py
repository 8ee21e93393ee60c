"""What the code that Kimi K2 and K2.5 are published with does to a chat, which their templates rely on."""

import itertools
import json
from typing import Any

from kvrelay_router.inputs.adapters.chat import Chat, as_dict, as_list

_INDENT = "  "
_NUMBER_BOUNDS = ("maximum", "minimum")
_BOUNDS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": _NUMBER_BOUNDS,
    "integer": _NUMBER_BOUNDS,
    "array": ("maxItems", "minItems"),
}
_TYPE_NAMES = {"integer": "number", "object": "{}", "array": "Array<any>"}


def adapt(chat: Chat) -> Chat:
    """Renames calls. The model names a tool only in a call's id, and copies the form of earlier ids."""
    numbers, ids, turns = itertools.count(), {}, []
    for turn in chat.turns:
        if calls := turn.get("tool_calls"):
            named = [call | {"id": f"functions.{call['function']['name']}:{next(numbers)}"} for call in calls]
            ids = {call["id"]: renamed["id"] for call, renamed in zip(calls, named, strict=True)}
            turn = turn | {"tool_calls": named}
        elif turn.get("tool_call_id") in ids:
            turn = turn | {"tool_call_id": ids[turn["tool_call_id"]]}
        turns.append(turn)
    variables = {"thinking": chat.variables.get("enable_thinking", True)} | chat.variables
    return Chat(turns, json.loads(json.dumps(chat.tools, sort_keys=True)), variables)


def declare_tools(chat: Chat) -> Chat:
    """K2.5 is told of its tools in TypeScript."""
    if not chat.tools:
        return chat
    functions = "".join(f"{_function(tool['function'])}\n" for tool in chat.tools)
    text = f"# Tools\n\n## functions\nnamespace functions {{\n{functions}}}\n"
    return chat._replace(variables=chat.variables | {"tools_ts_str": text})


def _function(function: dict[str, Any]) -> str:
    root = as_dict(function.get("parameters"))
    lines, parameters = [], _object(root, "")
    if '"$ref": "#"' in json.dumps(root):
        lines.append(f"interface parameters {_object(root | {'additionalProperties': None}, '')}")
        parameters = "parameters"
    for name, schema in as_dict(root.get("$defs")).items():
        lines.append(
            f"{_comment(as_dict(schema).get('description'), '')}interface {name} {_type(schema, '')}"
        )
    about = _comment(function.get("description"), "")
    return "\n".join([*lines, f"{about}type {function['name']} = (_: {parameters}) => any;"])


def _type(schema: Any, indent: str) -> str:
    if not isinstance(schema, dict):
        return "null" if schema is False else "any"
    kind = schema.get("type", "any")
    if isinstance(reference := schema.get("$ref"), str):
        return "parameters" if reference == "#" else reference.rpartition("/")[2]
    if options := as_list(schema.get("anyOf") or schema.get("oneOf")):
        return " | ".join(_type(option, indent) for option in options)
    if values := as_list(schema.get("enum")):
        return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in values)
    if kind == "object":
        return _object(schema, indent)
    if kind == "array":
        item, inner = schema.get("items") or {}, indent + _INDENT
        if notes := _notes(item, inner):
            return f"Array<\n{notes}{inner}{_type(item, inner)}\n{indent}>"
        return f"Array<{_type(item, indent)}>"
    return " | ".join(_TYPE_NAMES.get(str(name), str(name)) for name in as_list(kind) or [kind])


def _object(schema: dict[str, Any], indent: str) -> str:
    properties, inner = as_dict(schema.get("properties")), indent + _INDENT
    required = set(map(str, as_list(schema.get("required"))))
    fields = []
    for name in sorted(properties, key=lambda name: (name not in required, name)):
        notes, default = _notes(properties[name], inner), as_dict(properties[name]).get("default")
        if default is not None:
            text = (
                repr(default) if isinstance(default, int | float) else json.dumps(default, ensure_ascii=False)
            )
            notes += f"{inner}// Default: {text}\n"
        fields.append(f"{notes}{inner}{name}{'?' * (name not in required)}: {_type(properties[name], inner)}")
    if (others := schema.get("additionalProperties")) is not None:
        fields.append(f"{inner}[k: string]: {'never' if others is False else _type(others, inner)}")
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _notes(schema: Any, indent: str) -> str:
    """The comments above a value: its description, and its bounds."""
    schema = as_dict(schema)
    keys = () if schema.keys() & {"$ref", "anyOf", "enum"} else _BOUNDS.get(str(schema.get("type")), ())
    bounds = ", ".join(f"{key}: {schema[key]}" for key in keys if key in schema)
    return _comment(schema.get("description"), indent) + (bounds and f"{indent}// {bounds}\n")


def _comment(text: Any, indent: str) -> str:
    lines = str(text).split("\n") if text else []
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in lines)
