"""A tool's schema as a list of arguments between tags, if a grammar can enforce all of it that way."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvrelay_router.outputs.tool_parsers.arguments import parts_of, types_of

_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_DEFINITIONS = ("$defs", "definitions")
_OBJECT_KEYWORDS = {*_NOTES, *_DEFINITIONS, "type", "properties", "required", "additionalProperties"}
_TEXT_KEYWORDS = {*_NOTES, "type", "enum", "const", "anyOf", "$ref"}
_MAX_COPIED_CHARS = 1 << 17  # each argument that has a reference gets a copy of the definitions
_PLAIN_KEY = re.compile(r"[\w.:/$-]+")
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')


@dataclass(frozen=True, slots=True)
class TaggedArgument:
    key: str
    is_required: bool
    schema: Mapping[str, Any] | None = None  # of a value that is written as JSON
    is_any_text: bool = False
    texts: Sequence[str] = ()
    may_be_null: bool = False


def tagged_arguments(root: Mapping[str, Any]) -> list[TaggedArgument] | None:
    """llguidance has accepted `root`, but a lenient check lets odd schemas through."""
    properties, required = root.get("properties", {}), root.get("required", [])
    source = json.dumps(root)
    if (
        root.keys() - _OBJECT_KEYWORDS
        or root["type"] != "object"
        or not (isinstance(properties, dict) and isinstance(required, list))
        or len(source) * min(len(properties), source.count('"$ref"')) > _MAX_COPIED_CHARS
        or root.get("additionalProperties", not properties) is not False
        or not all(isinstance(key, str) and key in properties for key in required)
        or _OTHER_REFERENCE.search(source)
    ):
        return None
    arguments = [_argument(key, key in required, schema, root) for key, schema in properties.items()]
    return list(filter(None, arguments)) if all(arguments) else None


def _argument(key: str, is_required: bool, schema: Any, root: Mapping[str, Any]) -> TaggedArgument | None:
    parts, types = list(parts_of(schema, root)), types_of(schema, root)
    if not _PLAIN_KEY.fullmatch(key) or not all(isinstance(part, dict) for part in parts):
        return None
    leaves = [part for part in parts if not part.keys() & {"anyOf", "oneOf", "allOf", "$ref"}]
    if not leaves or not all(types_of(leaf, root) for leaf in leaves):
        return None
    if "string" not in types:
        names = _DEFINITIONS if '"$ref"' in json.dumps(schema) else ()
        return TaggedArgument(key, is_required, schema | {name: root[name] for name in names if name in root})
    # A string has no quotes here, so its schema cannot be handed on as JSON's is.
    if types - {"string", "null"} or any(part.keys() - _TEXT_KEYWORDS for part in parts):
        return None
    if any(len(part.keys() - _NOTES) > 1 for part in parts if part.keys() & {"anyOf", "$ref"}):
        return None
    values: list[Any] = []
    is_any_text = False
    for leaf in leaves:
        allowed = types_of(leaf, root)
        if listed := [leaf["const"]] if "const" in leaf else leaf.get("enum"):
            if not isinstance(listed, list):
                return None
            values += [value for value in listed if types_of({"const": value}, root) <= allowed]
        else:
            is_any_text = is_any_text or "string" in allowed
            values += [None] * ("null" in allowed)
    texts = [value for value in values if value is not None]
    if not (is_any_text or values) or not all(
        text and text.isprintable() and "<" not in text for text in texts
    ):
        return None
    return TaggedArgument(key, is_required, None, is_any_text, texts, None in values)
