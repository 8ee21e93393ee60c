"""Rewrites a client's JSON schema, in two steps.

`normalize` gives an equal schema in one dialect, which the finished reply can be checked against.
`Relaxation` gives the part of that which llguidance can enforce while decoding.
"""

import json
import re
from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import Any

from llguidance import LLMatcher
from referencing import Registry, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT201909, specification_with

Schema = dict[str, Any] | bool

PLACE = "$comment"  # where a normalised schema keeps its place in the client's
_DEFINITIONS = "#/$defs/"

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_NUMBER = (int, float)
_VALUE_KEYWORDS: dict[str, type | tuple[type, ...]] = {
    "type": (str, list), "enum": list, "const": object, "required": list, "dependentRequired": dict,
    "pattern": str, "format": str, "uniqueItems": bool, "multipleOf": _NUMBER,
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _NUMBER),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), _NUMBER),
    **dict.fromkeys(("minProperties", "maxProperties", "minContains", "maxContains"), _NUMBER),
}  # fmt: skip
_SCHEMA_KEYWORDS = (
    "items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else",
    "unevaluatedItems", "unevaluatedProperties",
)  # fmt: skip
_LIST_KEYWORDS = ("prefixItems", "anyOf", "oneOf", "allOf")
_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas")
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")

_ENFORCED = frozenset({
    "$ref", "type", "enum", "const", "required", "multipleOf", "minimum", "maximum", "exclusiveMinimum",
    "exclusiveMaximum", "minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties",
    "items", "prefixItems", "additionalProperties", "properties", "patternProperties", "anyOf", "allOf",
})  # fmt: skip
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "maxLength", "maxItems")
_LARGEST_EXACT_INTEGER = 2**53 - 1  # llguidance reads numbers as doubles
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_YEAR = r"[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9]"
_LEAP_YEAR = r"\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_REAL_DAY = {"pattern": rf"^(({_YEAR})-(0[13-9]|1|02-([01]|2[0-8]))|({_LEAP_YEAR})-02-29)"}
# What else a format needs. llguidance allows the year 0 and any 29 February. The others are Pydantic's.
_FORMAT_SCHEMAS: dict[str, Schema] = {
    "date": _REAL_DAY,
    "date-time": _REAL_DAY,
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    **{f"uuid{n}": {"format": "uuid", "pattern": f"^.{{14}}{n}.{{4}}[89abAB]"} for n in range(1, 9)},
}
_DECIMAL_HAS_A_DIGIT = "^(?!^[-+.]*$)"  # how Pydantic's pattern for a Decimal begins
PATTERN_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)


class SchemaError(Exception):
    def __init__(self, place: str, problem: str, remedy: str = "Correct or remove that part.") -> None:
        self.place, self.problem, self.remedy = place, problem, remedy


def normalize(root: Mapping[str, Any]) -> dict[str, Any]:
    """The schema in draft 2020-12, without annotations, and with every reference pointing into its $defs."""
    dialect = root.get("$schema")
    specification: Specification[Any] = DRAFT201909  # it reads both old and new definitions
    if isinstance(dialect, str):
        specification = specification_with(dialect, default=specification)
    names: dict[int, str] = {}
    pending: list[tuple[str, Any, str, Any]] = []

    def refer(reference: Any, place: str, resolver: Any) -> str:
        try:
            target = resolver.lookup(reference)  # the registry has no way to fetch anything
        except (Unresolvable, AttributeError, TypeError, ValueError):
            problem = f"the reference {str(reference)[:200]!r} leads nowhere in this schema"
            raise SchemaError(place, problem, "Put its target in $defs: nothing is ever fetched.") from None
        if id(target.contents) not in names:
            names[id(target.contents)] = name = f"d{len(names)}"
            pending.append((name, target.contents, reference, target.resolver))
        return _DEFINITIONS + names[id(target.contents)]

    def convert(given: Any, place: str, resolver: Any) -> Schema:
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            raise SchemaError(place, "a schema must be an object or a boolean")
        if isinstance(given.get("$id"), str):
            resolver = resolver.in_subresource(specification.create_resource(given))
        schema: dict[str, Any] = {PLACE: place}
        for key, value in _in_latest_draft(given).items():
            at = f"{place}/{key}"
            if key in _REFERENCES:
                schema["$ref"] = refer(value, at, resolver)
            elif key in _SCHEMA_KEYWORDS:
                schema[key] = convert(value, at, resolver)
            elif key in _LIST_KEYWORDS and isinstance(value, list):
                schema[key] = [convert(part, f"{at}/{index}", resolver) for index, part in enumerate(value)]
            elif key in _MAP_KEYWORDS and isinstance(value, dict):
                schema[key] = {name: convert(part, f"{at}/{name}", resolver) for name, part in value.items()}
            elif key in _VALUE_KEYWORDS and _is_valid(key, value):
                schema[key] = value
            elif key in (*_LIST_KEYWORDS, *_MAP_KEYWORDS, *_VALUE_KEYWORDS):
                raise SchemaError(at, f"{json.dumps(value)[:100]} is not a value that {key} can have")
        if isinstance(tag := given.get("discriminator"), dict) and isinstance(tag.get("propertyName"), str):
            schema["discriminator"] = tag["propertyName"]
        return (
            {PLACE: place, "anyOf": [schema, {"type": "null"}]} if given.get("nullable") is True else schema
        )

    resource = specification.create_resource(root)
    uri = root["$id"] if isinstance(root.get("$id"), str) else ""
    normal = convert(root, "#", Registry().with_resource(uri, resource).resolver(uri))
    definitions = {}
    while pending:
        name, *arguments = pending.pop()
        definitions[name] = convert(*arguments)
    assert isinstance(normal, dict)
    return normal | {"$defs": definitions}


def _in_latest_draft(given: dict[str, Any]) -> dict[str, Any]:
    schema = {key: value for key, value in given.items() if value is not None or key == "const"}
    if isinstance(schema.get("required"), bool):  # its parent reads this
        del schema["required"]
    if isinstance(properties := schema.get("properties"), dict):
        marked = [
            key for key, part in properties.items() if isinstance(part, dict) and part.get("required") is True
        ]
        if marked and isinstance(listed := schema.get("required", []), list):
            schema["required"] = listed + marked
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], schema.get("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(schema.get("dependencies"), dict):
        for name, needs in schema["dependencies"].items():
            key = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
            schema[key] = {name: needs} | (schema[key] if isinstance(schema.get(key), dict) else {})
    return schema


def _is_valid(keyword: str, value: Any) -> bool:
    has_right_type = isinstance(value, _VALUE_KEYWORDS[keyword])
    if not has_right_type:
        return False
    if keyword == "type":
        return all(name in _TYPES for name in ([value] if isinstance(value, str) else value))
    if keyword == "required":
        return all(isinstance(name, str) for name in value)
    if keyword == "dependentRequired":
        return all(_is_valid("required", names) for names in value.values())
    return keyword != "multipleOf" or value > 0


def subschemas(schema: Schema) -> Iterator[Schema]:
    """Those directly inside it, apart from its $defs."""
    for key, value in schema.items() if isinstance(schema, dict) else ():
        if key in _SCHEMA_KEYWORDS:
            yield value
        elif key in _LIST_KEYWORDS:
            yield from value
        elif key in _MAP_KEYWORDS:
            yield from value.values()


def walk(*schemas: Schema) -> Iterator[dict[str, Any]]:
    """These and all inside them, without following references."""
    pending = list(schemas)
    while pending:
        if isinstance(schema := pending.pop(), dict):
            yield schema
            pending += subschemas(schema)


def definition_name(schema: Mapping[str, Any]) -> str:
    return schema["$ref"].removeprefix(_DEFINITIONS)


def resolve(schema: Schema, definitions: Mapping[str, Schema]) -> Schema:
    """Follow a schema that is nothing but a reference. Nothing satisfies a circle of them."""
    for _ in range(len(definitions) + 1):
        if not isinstance(schema, dict) or schema.keys() - {PLACE} != {"$ref"}:
            return schema
        schema = definitions[definition_name(schema)]
    return False


def with_definitions(schema: Schema, definitions: Mapping[str, Schema]) -> dict[str, Any]:
    """A schema that stands alone: it has the definitions that it can reach."""
    if isinstance(schema, bool):
        return {} if schema else {"allOf": [False]}
    reached: dict[str, Schema] = {}
    pending: list[Schema] = [schema]
    while pending:
        for part in walk(pending.pop()):
            if "$ref" in part and (name := definition_name(part)) not in reached:
                reached[name] = definitions[name]
                pending.append(definitions[name])
    return schema | {"$defs": reached} if reached else schema


class Leniency(IntEnum):
    """How much is left to the final check. Each is tried if llguidance refuses the one before."""

    UNSUPPORTED_KEYWORDS = 0
    UNSUPPORTED_VALUES = 1  # patterns, multiples and bounds, each of which is tried alone
    INTERSECTIONS = 2  # every way in which two schemas can apply to one value


class Relaxation:
    """A normalised schema, in the keywords that llguidance enforces."""

    def __init__(self, normal: Mapping[str, Any], leniency: Leniency) -> None:
        self.is_exact = True  # whatever this allows, the client's schema does
        self._leniency = leniency
        self._given: Mapping[str, Schema] = normal["$defs"]
        self._tagged: list[tuple[str, list[Schema]]] = []
        self.definitions = {name: self._relax(schema) for name, schema in self._given.items()}
        self.root = self._relax({key: value for key, value in normal.items() if key != "$defs"})
        # Pydantic does not require a tag that has a default, but cannot read a member of a union without it.
        for tag, members in self._tagged:
            for member in (resolve(member, self.definitions) for member in members):
                if isinstance(member, dict) and tag in member.get("properties", ()):
                    member["required"] = list(dict.fromkeys([*member.get("required", ()), tag]))

    def _relax(self, given: Schema) -> Schema:
        if isinstance(given, bool):
            return given
        if given.get("enum") == [] or ("not" in given and self._allows_anything(given["not"])):
            return False
        schema: dict[str, Any] = {}
        also: list[Schema] = []
        for key, value in given.items():
            if key == "oneOf":
                self.is_exact = False
                members = [self._relax(part) for part in value]
                if "anyOf" in given:
                    also.append({"anyOf": members})
                else:
                    schema["anyOf"] = members
            elif key == "pattern":
                schema |= self._pattern(value)
                also += [{"pattern": "[0-9]"}] * value.startswith(_DECIMAL_HAS_A_DIGIT)
            elif key == "format":  # any other is only an annotation
                schema |= {key: value} if value in _FORMATS else {}
                also += [_FORMAT_SCHEMAS[value]] if value in _FORMAT_SCHEMAS else []
            elif key == "multipleOf":
                schema |= self._if_supported("number", key, value)
            elif key in _BOUNDS:
                self.is_exact &= abs(value) <= _LARGEST_EXACT_INTEGER
                schema |= self._if_supported(given.get("type", list(_TYPES)), key, value)
            elif key in ("enum", "const") and _has_large_integer(value):
                self.is_exact = False
            elif key not in _ENFORCED:
                is_idle = key == "uniqueItems" and not value
                self.is_exact &= is_idle or key in (PLACE, "discriminator", "propertyNames")
            elif key in _SCHEMA_KEYWORDS:
                schema[key] = self._relax(value)
            elif key in _LIST_KEYWORDS:
                schema[key] = [self._relax(part) for part in value]
            elif key in _MAP_KEYWORDS:
                schema[key] = {name: self._relax(part) for name, part in value.items()}
            else:
                schema[key] = value
        if also:
            schema["allOf"] = [*schema.get("allOf", ()), *also]
        if "discriminator" in given:
            self._tagged.append((given["discriminator"], schema.get("anyOf", [])))
        if "propertyNames" in given:
            self._name_properties(schema, resolve(given["propertyNames"], self._given))
        if schema.get("minProperties", 0) > 1:  # llguidance counts a repeated key twice
            self.is_exact = False
        if self._leniency is Leniency.INTERSECTIONS:
            self.is_exact, schema = False, _without_intersections(schema)
        return schema["allOf"][0] if schema.keys() == {"allOf"} and len(schema["allOf"]) == 1 else schema

    def _allows_anything(self, given: Schema) -> bool:
        given = resolve(given, self._given)
        return given is True or (isinstance(given, dict) and given.keys() <= {PLACE})

    def _pattern(self, pattern: str) -> dict[str, Any]:
        """Without its lookarounds and word boundaries, a pattern matches at least what it did."""
        kept, depth = [], 0
        for token in PATTERN_TOKEN.findall(pattern):
            if depth:
                depth += token.startswith("(") - (token == ")")
            elif token.startswith("(?") or token in (r"\b", r"\B"):
                self.is_exact, depth = False, int(token.startswith("("))
            else:
                kept.append(token)
        return self._if_supported("string", "pattern", "".join(kept))

    def _if_supported(self, kind: str | list[str], key: str, value: Any) -> dict[str, Any]:
        if self._leniency >= Leniency.UNSUPPORTED_VALUES:
            grammar = LLMatcher.grammar_from_json_schema({"type": kind, key: value})
            if LLMatcher.validate_grammar(grammar):
                self.is_exact = False
                return {}
        return {key: value}

    def _name_properties(self, schema: dict[str, Any], names: Schema) -> None:
        """Express propertyNames with the keywords for properties, where it is a list or a pattern."""
        rules = {"enum": []} if names is False else {} if names is True else dict(names)
        rules.pop(PLACE, None)
        if rules.get("type") == "string":
            del rules["type"]
        values = schema.get("additionalProperties", True)
        is_map = not (schema.get("properties") or schema.get("patternProperties"))
        if is_map and rules.keys() in ({"enum"}, {"const"}):
            listed = rules["enum"] if "enum" in rules else [rules["const"]]
            properties = {name: values for name in listed if isinstance(name, str)}
            schema |= {"properties": properties, "additionalProperties": False}
        elif is_map and "pattern" in rules and (pattern := self._pattern(rules["pattern"])):
            schema |= {"patternProperties": {pattern["pattern"]: values}, "additionalProperties": False}
            self.is_exact &= len(rules) == 1
        else:
            self.is_exact &= not rules


def _has_large_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_large_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _LARGEST_EXACT_INTEGER


def _without_intersections(schema: dict[str, Any]) -> dict[str, Any]:
    if "properties" not in schema:
        for key in ("$ref", "anyOf", "allOf"):
            if key in schema and (key != "allOf" or schema.get("type") in (None, "object")):
                return {key: schema[key][:1] if key == "allOf" else schema[key]}
    dropped = {"$ref", "anyOf", "allOf", "minProperties", "maxProperties", "multipleOf"}
    if "patternProperties" in schema:
        dropped |= {"patternProperties", "additionalProperties"}
    return {key: value for key, value in schema.items() if key not in dropped}
