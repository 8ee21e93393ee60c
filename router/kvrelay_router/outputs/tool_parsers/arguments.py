"""Types the arguments that are written between tags, where only a tool's schema tells 10115 from "10115"."""

import ast
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

import msgspec

Types = frozenset[str]  # names of JSON types

STRING = frozenset({"string"})

_TYPE_NAMES = {
    type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array",
    dict: "object",
}  # fmt: skip
_MAX_PYTHON_CHARS = 1 << 14  # reading Python is slow, and happens on the event loop
_MAX_SUBSCHEMAS = 1024  # that one look-up visits, for the same reason
_MAX_DEPTH = 32
_MAX_ENUM_VALUES = 256
_STRING_KEYWORDS = frozenset({"pattern", "format", "minLength", "maxLength"})


class ArgumentSchema:
    """The keys and types that a tool's schema gives its arguments, through references and combinators."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._budget = _MAX_SUBSCHEMAS
        self._types: dict[str, Types] = {}
        self._listed_texts: dict[str, set[str]] = {}  # the strings in each key's enums
        self.keys: set[str] = set()
        self._num_objects = 0
        self._resolve(root, self._note_keys)

    def types(self, key: str, written: Mapping[str, str] | None = None) -> Types:
        """Empty if the schema does not say. `written` holds other arguments, which rule out alternatives."""
        if key not in self._types:
            self._types[key] = self._look_up(key, {})
        return (written and self._look_up(key, written)) or self._types[key]

    def depends_on_others(self, types: Types) -> bool:
        """Whether other arguments may decide between a string and another of these types."""
        return self._num_objects > 1 and types > STRING

    def lists(self, key: str, text: str) -> bool:
        """Whether `text` is one of the key's strings, as "None" or "1" may be. Call types() first."""
        return text in self._listed_texts.get(key, ())

    def _note_keys(self, schema: Mapping[str, Any]) -> None:
        if properties := _object(schema, "properties"):
            self.keys.update(properties)
            self._num_objects += 1

    def _look_up(self, key: str, written: Mapping[str, str]) -> Types:
        def value_types(schema: Mapping[str, Any]) -> Types | None:
            texts = (value for value in _sample(schema) if isinstance(value, str))
            self._listed_texts.setdefault(key, set()).update(texts)
            return _stated_types(schema)

        def types_in(schema: Mapping[str, Any]) -> Types | None:
            properties = _object(schema, "properties")
            if any(_excludes(properties[name], written[name]) for name in properties.keys() & written.keys()):
                return frozenset()
            if key in properties:
                return self._resolve(properties[key], value_types)
            # Every pattern is taken to match: a client's pattern must not run on the event loop.
            others = [schema.get("additionalProperties"), *_object(schema, "patternProperties").values()]
            return _union(self._resolve(other, value_types) for other in others[:_MAX_ENUM_VALUES])

        self._budget = _MAX_SUBSCHEMAS
        return self._resolve(self._root, types_in) or frozenset()

    def _resolve(
        self, schema: Any, own_types: Callable[[Mapping[str, Any]], Types | None], path: tuple[int, ...] = ()
    ) -> Types | None:
        """The types that `schema` and all that it refers to allow. None if none of them says."""
        if not isinstance(schema, dict) or id(schema) in path or len(path) > _MAX_DEPTH or self._budget <= 0:
            return None
        self._budget -= 1

        def each(schemas: Any) -> Iterator[Types | None]:
            for part in schemas[:_MAX_SUBSCHEMAS] if isinstance(schemas, list) else ():
                yield self._resolve(part, own_types, (*path, id(schema)))

        conditional = [schema.get("then"), schema.get("else"), *_object(schema, "dependentSchemas").values()]
        found = [
            own_types(schema),
            *each([self._target(schema.get("$ref"))]),
            *each(schema.get("allOf")),
            *(_union(each(options)) for options in (schema.get("anyOf"), schema.get("oneOf"), conditional)),
        ]
        stated = [types for types in found if types is not None]
        return frozenset.intersection(*stated) if stated else None

    def _target(self, reference: Any) -> Any:
        if not isinstance(reference, str):
            return None
        target: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(target, list):
                target = target[int(step)] if step in map(str, range(len(target))) else None
            else:
                name = step.replace("~1", "/").replace("~0", "~")
                target = target.get(name) if isinstance(target, dict) else None
        return target


def _object(schema: Mapping[str, Any], keyword: str) -> Mapping[str, Any]:
    return value if isinstance(value := schema.get(keyword), dict) else {}


def _union(options: Iterable[Types | None]) -> Types | None:
    stated = [types for types in options if types is not None]
    return frozenset.union(*stated) if stated else None


def _listed_values(schema: Any) -> list[Any] | None:
    if not isinstance(schema, dict):
        return None
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def _sample(schema: Mapping[str, Any]) -> list[Any]:
    """The values at both ends of an enum, where a null would be."""
    values = _listed_values(schema) or []
    return values[:_MAX_ENUM_VALUES] + values[-_MAX_ENUM_VALUES:]


def _stated_types(schema: Mapping[str, Any]) -> Types | None:
    named = schema.get("type")
    if named is None and (values := _sample(schema)):
        named = [_TYPE_NAMES[type(value)] for value in values]
    if named is None:
        return STRING if _STRING_KEYWORDS & schema.keys() else None
    # Tools that were written for Gemini say STRING, and some that were made from Python functions say str.
    names = (
        name.lower() for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)
    )
    types = {"string" if name == "str" else name for name in names}
    return frozenset(types | {"integer"} if "number" in types else types)


def _excludes(schema: Any, text: str) -> bool:
    values = _listed_values(schema)
    if values is None or len(values) > _MAX_ENUM_VALUES:
        return False
    return all(text.strip() not in (str(value), json.dumps(value)) for value in values)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def as_json(text: str, types: Types) -> str:
    """A value as JSON. It is a string unless it reads as another type that is allowed."""
    source = text.strip()
    try:
        try:
            value = json.loads(source, parse_constant=msgspec.json.decode)  # which refuses NaN
        except ValueError:  # some templates write values as Python does
            if len(source) > _MAX_PYTHON_CHARS or not source.startswith(("[", "{", "True", "False", "None")):
                raise
            source = json.dumps(ast.literal_eval(source), ensure_ascii=False)
            value = msgspec.json.decode(source)
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return quoted(text)
    name = _TYPE_NAMES[type(value)]
    fits = name != "string" and name in types
    return source if fits or "string" not in types else quoted(text)
