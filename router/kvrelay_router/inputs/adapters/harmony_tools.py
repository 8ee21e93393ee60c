"""Declares tools to gpt-oss in the TypeScript that OpenAI's harmony library writes, to the character."""

import json
from typing import Any

from kvrelay_router.inputs.adapters.chat import as_dict, as_list

_INDENT = "    "


def namespace_of(tools: list[dict[str, Any]]) -> str:
    functions = "".join(_function(tool["function"]) for tool in tools)
    return f"## functions\n\nnamespace functions {{\n\n{functions}}} // namespace functions"


def _function(function: dict[str, Any]) -> str:
    about = _comments(function.get("description", "").splitlines(), "")
    parameters = f"_: {_type(function['parameters'], '')}" if "parameters" in function else ""
    return f"{about}type {function['name']} = ({parameters}) => any;\n\n"


def _type(schema: Any, indent: str) -> str:
    schema = as_dict(schema)
    kind = schema.get("type")
    if options := as_list(schema.get("oneOf")):
        return "".join(f"\n{_option(as_dict(option), indent)}" for option in options)
    if as_list(kind):
        return " | ".join("number" if name == "integer" else str(name) for name in kind)
    if kind == "object":
        required = set(map(str, as_list(schema.get("required"))))
        fields = "".join(
            _field(name + "?" * (name not in required), as_dict(field), indent)
            for name, field in as_dict(schema.get("properties")).items()
        )
        return f"{_comments([schema.get('description')], indent)}{{\n{fields}{indent}}}"
    if kind == "array":
        return f"{_type(schema['items'], indent)}[]" if "items" in schema else "Array<any>"
    if kind == "string":
        return (
            " | ".join(f'"{text}"' for text in as_list(schema.get("enum")) if isinstance(text, str)) or kind
        )
    return "number" if kind in ("number", "integer") else "boolean" if kind == "boolean" else "any"


def _field(name: str, schema: dict[str, Any], indent: str) -> str:
    about, options = schema.get("description"), [as_dict(option) for option in as_list(schema.get("oneOf"))]
    title = f"{indent}// {schema['title']}\n{indent}//\n" if "title" in schema else ""
    examples = as_list(schema.get("examples"))
    listed = ["Examples:", *(f'- "{text}"' for text in examples if isinstance(text, str))] if examples else []
    if not options:
        default = f" // {_default(schema)}" if "default" in schema else ""
        notes = _comments([about, *listed], indent)
        return f"{title}{notes}{indent}{name}: {_nullable(schema, indent + _INDENT)},{default}\n"
    is_shown = about not in (None, options[0].get("description"))
    notes = _comments([*listed, about if is_shown else None, _default(schema)], indent)
    lines = (
        _option(
            option, indent, is_described=option.get("description") != about and (place > 0 or not is_shown)
        )
        for place, option in enumerate(options)
    )
    return f"{title}{notes}{indent}{name}:\n" + "".join(f"{line}\n" for line in lines) + f"{indent},\n"


def _option(schema: dict[str, Any], indent: str, *, is_described: bool = True) -> str:
    notes = [schema.get("description") if is_described else None, _default(schema)]
    comment = " ".join(note for note in notes if isinstance(note, str))
    return f"{indent} | {_nullable(schema, indent + '   ')}" + (comment and f" // {comment}")


def _nullable(schema: dict[str, Any], indent: str) -> str:
    text = _type(schema, indent)
    return f"{text} | null" if schema.get("nullable") is True and "null" not in text else text


def _default(schema: dict[str, Any]) -> str | None:
    if "default" not in schema:
        return None
    if isinstance(value := schema["default"], str):
        return f"default: {value}" if schema.get("enum") else f'default: "{value}"'
    return f"default: {json.dumps(value, ensure_ascii=False, separators=(',', ':'))}"


def _comments(lines: list[Any], indent: str) -> str:
    return "".join(f"{indent}// {line}\n" for line in lines if isinstance(line, str))
