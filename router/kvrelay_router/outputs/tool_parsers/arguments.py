"""Arguments that are written between tags, where only the tool's schema gives their types."""

import ast
import json
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from kvrelay_router.outputs.text_stream import Reading
from kvrelay_router.outputs.tool_parsers.format import CallReader

_TYPE_NAMES = {
    type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array",
    dict: "object",
}  # fmt: skip
_MAX_PYTHON_CHARS = 1 << 14  # reading Python is slow, and happens on the event loop


class Arguments:
    """Begins a call, and writes its arguments as a JSON object. Strings are sent as they arrive."""

    def __init__(self, reader: CallReader, name: str) -> None:
        reader.begin_call(name)
        self._reader = reader
        self._write = reader.out.arguments
        self._schema = reader.tools.get(name, {})
        self._is_empty = True

    def copy(self, key: str, *closers: str, types: set[str] | None = None) -> Reading[bool]:
        """False if the value is cut short."""
        stream = self._reader.stream
        self._write(("{" if self._is_empty else ", ") + _quoted(key) + ": ")
        self._is_empty = False
        if types is None:
            properties = self._schema.get("properties")
            types = types_of(properties.get(key) if isinstance(properties, dict) else None, self._schema)
        if types == {"string"}:
            self._write('"')
            closer = yield from stream.copy_until(closers, lambda s: self._write(_quoted(s)[1:-1]))
            self._write('"' if closer else "")
        elif (
            self._reader.is_constrained
            and "string" not in types
            and (yield from stream.copy_json(self._write))
        ):
            _, closer = yield from stream.read_until(*closers)  # this one is not inside a string
        else:
            text, closer = yield from stream.read_until(*closers)
            self._write(_as_json(text, types) if closer else "")
        return closer is not None

    def close(self, *closers: str) -> Reading[str | None]:
        """A call that was cut short stays incomplete, so that nobody runs it without all its arguments."""
        _, closer = yield from self._reader.stream.read_until(*closers)
        if closer:
            self._write("{}" if self._is_empty else "}")
        return closer


def parts_of(schema: Any, root: Mapping[str, Any]) -> Iterator[Any]:
    """The schema, and those that it names or combines."""
    pending, followed = [schema], set()
    while pending:
        yield (schema := pending.pop())
        if not isinstance(schema, dict):
            continue
        for key in ("anyOf", "oneOf", "allOf"):
            if isinstance(schema.get(key), list):
                pending += schema[key]
        if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            pending.append(target)


def types_of(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """The JSON types that a schema allows; empty if it does not say."""
    types: set[str] = set()
    for part in parts_of(schema, root):
        if not isinstance(part, dict):
            continue
        named = part.get("type")
        if named is None:
            values = [part["const"]] if "const" in part else part.get("enum")
            named = [_TYPE_NAMES[type(value)] for value in values] if isinstance(values, list) else []
        types.update(
            name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)
        )
    return types


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _as_json(text: str, types: set[str]) -> str:
    source = text.strip()
    try:
        try:
            value = msgspec.json.decode(source)
        except msgspec.DecodeError:  # some templates write values as Python does
            if len(source) > _MAX_PYTHON_CHARS or not source.startswith(("[", "{", "True", "False", "None")):
                raise
            source = json.dumps(ast.literal_eval(source), ensure_ascii=False)
            value = msgspec.json.decode(source)
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return _quoted(text)
    name = _TYPE_NAMES[type(value)]
    fits = name != "string" and (name in types or (name == "integer" and "number" in types))
    return source if fits or "string" not in types else _quoted(text)
