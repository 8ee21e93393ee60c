"""Formats in which each argument is written between tags, and only the tool's schema gives its type.

A grammar cannot hold such arguments to a schema, so constrained calls are written as Hermes writes them.
"""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from kvrelay_router.text.scanner import Reading
from kvrelay_router.text.tools.format import CallReader
from kvrelay_router.text.tools.json_formats import Hermes

_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


class QwenXml(Hermes):
    """<tool_call><function=f><parameter=key>value</parameter></function></tool_call>"""

    def read_calls(self, reader: CallReader) -> Reading[None]:
        scanner = reader.scanner
        if not (yield from scanner.accept("<function=")):
            yield from super().read_calls(reader)
            return
        name, marker = yield from scanner.read_until(">")
        if not (marker and name.strip()):
            return
        arguments = _Arguments(reader, name.strip())
        while (yield from scanner.accept("<parameter=")):
            key, _ = yield from scanner.read_until(">")
            # The template puts a line break on each side of a value. Other white space belongs to it.
            yield from scanner.literal("\n")
            if not (yield from arguments.copy(key.strip(), "\n</parameter>", "</parameter>")):
                return
        yield from arguments.close(self.closer)


class Glm(Hermes):
    """<tool_call>f<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>"""

    markers = (*Hermes.markers, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

    def read_calls(self, reader: CallReader) -> Reading[None]:
        scanner = reader.scanner
        yield from scanner.space()
        if (yield from scanner.peek("{")):
            yield from super().read_calls(reader)
            return
        name, marker = yield from scanner.read_until("<arg_key>", self.closer)
        if not (marker and name.strip()):
            return
        arguments = _Arguments(reader, name.strip())
        if marker == self.closer:
            reader.out.arguments("{}")
            return
        while True:
            key, _ = yield from scanner.read_until("</arg_key>")
            yield from scanner.accept("<arg_value>")
            if not (yield from arguments.copy(key.strip(), "</arg_value>")):
                return
            if not (yield from scanner.accept("<arg_key>")):
                break
        yield from arguments.close(self.closer)


class _Arguments:
    """Begins a call, and writes its arguments as a JSON object. Strings are sent as they arrive."""

    def __init__(self, reader: CallReader, name: str) -> None:
        reader.begin_call(name)
        self._scanner = reader.scanner
        self._write = reader.out.arguments
        self._schema = reader.tools.get(name, {})
        self._is_empty = True

    def copy(self, key: str, *closers: str) -> Reading[bool]:
        self._write(("{" if self._is_empty else ", ") + _quoted(key) + ": ")
        self._is_empty = False
        properties = self._schema.get("properties")
        types = _types(properties.get(key) if isinstance(properties, dict) else None, self._schema)
        if types == {"string"}:
            self._write('"')
            closer = yield from self._scanner.copy_until(closers, lambda s: self._write(_quoted(s)[1:-1]))
            self._write('"' if closer else "")
        else:
            text, closer = yield from self._scanner.read_until(*closers)
            self._write(_as_json(text, types) if closer else "")
        return closer is not None

    def close(self, closer: str) -> Reading[None]:
        """A call that was cut short stays incomplete, so that nobody runs it without all its arguments."""
        rest, marker = yield from self._scanner.read_until(closer)
        if marker or "</function>" in rest:
            self._write("{}" if self._is_empty else "}")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _types(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """The JSON types that a schema allows; empty if it does not say."""
    types: set[str] = set()
    pending, followed = [schema], set()
    while pending:
        if not isinstance(schema := pending.pop(), dict):
            continue
        named = schema.get("type")
        types.update(
            name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)
        )
        for key in ("anyOf", "oneOf", "allOf"):
            if isinstance(schema.get(key), list):
                pending += schema[key]
        if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            pending.append(target)
    return types


def _as_json(text: str, types: set[str]) -> str:
    source = _PYTHON_CONSTANTS.get(text.strip(), text.strip())
    try:
        value = msgspec.json.decode(source)
    except (msgspec.DecodeError, RecursionError):
        return _quoted(text)
    names = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    name = "null" if value is None else names.get(type(value))
    fits = name in types or (name == "integer" and "number" in types)
    return source if fits or "string" not in types else _quoted(text)
