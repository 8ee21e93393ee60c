"""Writes the Lark grammars of an answer's parts: its format and its tool calls."""

import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from kvrelay_router.outputs.tool_parsers.format import CALL_NUMBER, CallLayout, TagLayout, ToolFormat
from kvrelay_router.structured_output.input_terminal import InputTerminal
from kvrelay_router.structured_output.lark import Grammar, regex_for
from kvrelay_router.structured_output.schema import (
    Relaxation,
    Schema,
    SchemaError,
    definition_name,
    resolve,
    walk,
    with_definitions,
)
from kvrelay_router.structured_output.spec import INPUT_KEY

# With free white space, a model that has lost its way writes nothing else until max_tokens.
_COMPACT_JSON = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_COMMA, _COLON = "/, ?/", "/: ?/"
_ANY_TEXT = "/(?s:.*)/"
_ANY_KEY = r'/"[^"\\\x00-\x1f\x7f]*"/'
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
_PLAIN_KEY = re.compile(r"[\w.:/$-]+")
_BARE_KEY = re.compile(r"[\w./$-]+")
_OBJECT_KEYWORDS = frozenset({"type", "properties", "required", "additionalProperties"})
_ARRAY_KEYWORDS = frozenset({"type", "items", "minItems", "maxItems"})
_PARAMETER_BITS = 64  # of a parametric rule in llguidance
_TYPE_NAMES = {
    type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array",
    dict: "object",
}  # fmt: skip


def json_expression(schema: Schema, definitions: Mapping[str, Schema]) -> str:
    return "%json " + json.dumps(with_definitions(schema, definitions) | {"x-guidance": _COMPACT_JSON})


def regex_expression(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def choice_expression(texts: Sequence[str]) -> str:
    return f"/({'|'.join(map(regex_for, texts))})/"


@dataclass(frozen=True, slots=True)
class _TaggedValue:
    """How an argument can be written between tags: as JSON, or else as text without quotes."""

    types: frozenset[str]
    texts: Sequence[str] | None = None  # None: any, if it is a string


class GrammarBuilder:
    """Builds one answer's Lark grammar. Its methods give expressions, and `finish` makes a grammar of one."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self.argument_types: dict[str, dict[str, Any]] = {}  # by tool
        self._marker_ids = marker_ids
        self._rules: list[str] = []
        self._names: dict[tuple[str, str], str] = {}  # of rules, by their prefixes and definitions
        self._embedded: list[dict[str, str]] = []
        self._serials = itertools.count()
        self._definitions: Mapping[str, Schema] = {}  # this and the next are of the tool in hand
        self._definition_rules: dict[str, str] = {}
        self._quote = ""  # the `string_quote` of the calls' format

    def rule(self, expression: str, *, prefix: str = "rule", attributes: str = "") -> str:
        definition = f"{attributes}: {expression}"
        if (key := (prefix, definition)) not in self._names:
            self._names[key] = f"{prefix}_{next(self._serials)}"
            self._rules.append(self._names[key] + definition)
        return self._names[key]

    def embedded(self, grammar: str) -> str:
        """A client's grammar, in GBNF or in Lark. It keeps its own names and its own %ignore."""
        try:
            lark = gbnf_to_lark(grammar) if _GBNF_RULE.search(grammar) else grammar
        except Exception as error:  # the converter has no narrower class for a missing rule
            raise SchemaError("", str(error).partition("\n")[0][:300], "Correct it.") from None
        self._embedded.append({"name": f"embedded_{len(self._embedded)}", "lark_grammar": lark})
        return "@" + self._embedded[-1]["name"]

    def calls(self, form: ToolFormat, tools: Mapping[str, Relaxation | Grammar], *, parallel: bool) -> str:
        """One call or more, without the opener."""
        layout, self._quote = form.layout, form.string_quote
        call = self.rule(" | ".join(self._call(form, name, schema) for name, schema in tools.items()))
        more = f"({self.sequence(layout.between_calls)} {call})*" if parallel else ""
        return f"{self.sequence(layout.before_calls)} {call} {more} {self.sequence(layout.after_calls)}"

    def opened(self, form: ToolFormat, calls: str) -> str:
        return f"{self.sequence(form.opener_parts)} {calls}"

    def text_or_calls(self, form: ToolFormat, calls: str) -> str:
        if not form.opener:
            first = "".join([*form.layout.before_calls, *form.layout.before_name])[0]
            return rf"/\s*[^\s{regex_for(first)}](?s:.*)/ | {calls}"
        sign = next((part for part in form.opener_parts if part in self._marker_ids), form.opener)
        return f"{self.text_without(sign)} | {self.text_through(form.opener_parts)} {calls}"

    def finish(self, start: str) -> str:
        main = {"lark_grammar": "\n".join([f"start: {start}", *self._rules])}
        return json.dumps({"grammars": [main, *self._embedded]}, ensure_ascii=False)

    def _call(self, form: ToolFormat, name: str, parameters: Relaxation | Grammar) -> str:
        if isinstance(parameters, Grammar):
            return self._framed(form.tags or form.layout, name, self._input(form.tags, parameters))
        definitions = self._definitions = parameters.definitions
        self._definition_rules = {}
        root = resolve(parameters.root, definitions)
        schema = {"type": "object"} | (root if isinstance(root, dict) else with_definitions(root, {}))
        tagged = _tagged_values(schema, definitions) if form.tags else None
        if form.tags and tagged is not None:
            members = {key: self._tagged(form.tags, key, tagged[key], schema) for key in tagged}
            arguments = self._members(members, schema.get("required", ()), "")
            types = {key: {"type": sorted(value.types)} for key, value in tagged.items()}
            self.argument_types[name] = {"properties": types}
        elif self._quote or any(map(_has_optional_property, walk(schema, *definitions.values()))):
            arguments = self._value(schema)
        else:
            arguments = self.rule(json_expression(schema, definitions))
        return self._framed(form.tags if form.tags and tagged is not None else form.layout, name, arguments)

    def _framed(self, layout: CallLayout | TagLayout, name: str, arguments: str) -> str:
        head = self.sequence([*layout.before_name, name, *layout.after_name])
        return f"{head} {arguments} {self.sequence(layout.after_arguments)}"

    def _input(self, tags: TagLayout | None, grammar: Grammar) -> str:
        """A custom tool's arguments. What ends the text is part of its terminal, unless it is a token."""
        terminal = functools.partial(self.rule, prefix="INPUT")
        text = InputTerminal(grammar, terminal, in_json=tags is None).write()
        if tags is None:
            quote = _literal('"')
            return f'"{{" {_literal(_literal(INPUT_KEY))} {_COLON} {terminal(f"{quote} {text} {quote}")} "}}"'
        closer = [tags.value_padding, *tags.value_closer]
        plain = list(itertools.takewhile(lambda part: part not in self._marker_ids, closer))
        sign = closer[len(plain)] if len(plain) < len(closer) else "".join(tags.value_closer)
        text = terminal(f"({text} & {self.text_without(sign)}) {self.sequence(plain)}")
        head = self.sequence([*tags.before_key, INPUT_KEY, *tags.before_text])
        return f"{head} {text} {self.sequence([*closer[len(plain) :], *tags.after_value])}"

    def _tagged(self, tags: TagLayout, key: str, value: _TaggedValue, parent: Mapping[str, Any]) -> str:
        as_json = self.sequence([*tags.before_key, key, *tags.before_json])
        as_text = self.sequence([*tags.before_key, key, *tags.before_text])
        tail = self.sequence([tags.value_padding, *tags.value_closer])
        if "string" not in value.types:
            ways = [f"{as_json} {self._value(parent['properties'][key])} {tail}"]
        elif value.texts is None:
            ways = [f"{as_text} {self.text_through(tags.value_closer)}"]
        else:
            ways = [f"{as_text} {self.rule(choice_expression(value.texts))} {tail}"]
        is_null_a_text = value.texts is None and as_text == as_json
        if value.types >= {"string", "null"} and not is_null_a_text:
            ways.append(f'{as_json} "null" {tail}')
        return self.rule(f"({' | '.join(ways)}) {self.sequence(tags.after_value)}")

    def _value(self, schema: Schema) -> str:
        """JSON in which optional properties may come in any order, which llguidance's own does not allow.

        It is in the format's own notation, except for each value whose schema that could not enforce.
        """
        if self._quote and (text := _tagged_value(schema, self._definitions)) and "string" in text.types:
            return self._raw_string(text)
        if isinstance(schema, dict) and (
            (self._quote and schema.keys() & {"properties", "items", "anyOf"})
            or any("$ref" in s or _has_optional_property(s) for s in walk(schema))
        ):
            if schema.keys() == {"$ref"}:
                return self._definition(definition_name(schema))
            if alternatives := _alternatives(schema, self._definitions):
                return self.rule(" | ".join(map(self._value, alternatives)))
            if _is_plain_object(schema):
                return self._object(schema)
            if (
                schema.get("type") == "array"
                and schema.keys() <= _ARRAY_KEYWORDS
                and schema.get("maxItems", 1)
            ):
                return self._array(schema)
        return self.rule(json_expression(schema, self._definitions))

    def _raw_string(self, value: _TaggedValue) -> str:
        quote = self.sequence([self._quote])
        rest = self.text_through([self._quote])
        if value.texts is not None:
            rest = f"{self.rule(choice_expression(value.texts))} {quote}"
        return self.rule(f"{quote} {rest}" + ' | "null"' * ("null" in value.types))

    def _definition(self, name: str) -> str:
        if name not in self._definition_rules:
            rule = self._definition_rules[name] = f"rule_{next(self._serials)}"  # first, since it may recur
            self._rules.append(f"{rule}: {self._value(self._definitions[name])}")
        return self._definition_rules[name]

    def _object(self, schema: Mapping[str, Any]) -> str:
        properties = schema.get("properties", {})
        keys = {key: _literal(_literal(key)) for key in properties}
        written = keys
        if self._quote:  # Gemma's template sorts the keys
            properties = {key: properties[key] for key in sorted(properties, key=str.lower)}
            written = {key: _literal(key) if _BARE_KEY.fullmatch(key) else keys[key] for key in keys}
        members = {
            key: self.rule(f"{written[key]} {_COLON} {self._value(value)}")
            for key, value in properties.items()
            if resolve(value, self._definitions) is not False
        }
        other = None
        if (values := schema.get("additionalProperties", not properties)) is not False:
            key = self.rule(
                f"{_ANY_KEY} & ~({' | '.join(keys.values())})" if keys else _ANY_KEY, prefix="KEY"
            )
            other = self.rule(f"{key} {_COLON} {self._value(values)}")
        return self.rule(f'"{{" {self._members(members, schema.get("required", ()), _COMMA, other)} "}}"')

    def _array(self, schema: Mapping[str, Any]) -> str:
        item, least, most = (
            self._value(schema["items"]),
            int(schema.get("minItems", 0)),
            schema.get("maxItems"),
        )
        more = f"({_COMMA} {item}){{{max(least - 1, 0)},{'' if most is None else int(most) - 1}}}"
        return self.rule(f'"[" ({item} {more if most != 1 else ""}){"" if least else "?"} "]"')

    def _members(
        self, members: Mapping[str, str], required: Sequence[str], separator: str, other: str | None = None
    ) -> str:
        """Each at most once, and `other` any number of times. If all are required, they keep their order."""
        needed = [members[key] for key in dict.fromkeys(required) if key in members]
        if len(needed) == len(members):
            ordered = f" {separator} ".join(members.values())
            if other is None:
                return ordered
            return f"{ordered} ({separator} {other})*" if members else f"({other} ({separator} {other})*)?"
        # A bit of the rules' parameter says that a member has been written. Required members that get no bit
        # come first, and optional ones that get none may be repeated.
        num_fixed = max(0, len(needed) - _PARAMETER_BITS)
        fixed, needed = needed[:num_fixed], needed[num_fixed:]
        free = needed + [rule for key, rule in members.items() if key not in required]
        counted, uncounted = free[:_PARAMETER_BITS], free[_PARAMETER_BITS:] + [other] * (other is not None)
        one, rest = (f"members_{next(self._serials)}" for _ in range(2))
        ways = [f"{rule} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, rule in enumerate(counted)]
        self._rules.append(f"{one}::_ : {' | '.join(ways + [f'{rule} {rest}::_' for rule in uncounted])}")
        may_go_on = "" if uncounted else f"%if not(is_ones([0:{len(counted)}]))"
        may_end = f"%if is_ones([0:{len(needed)}])" if needed else ""
        self._rules.append(f'{rest}::_ : {separator} {one}::_ {may_go_on} | "" {may_end}')
        start = self.rule(f"{one}::0x0")
        return f" {separator} ".join([*fixed, start]) if needed else f"{start}?"

    def sequence(self, parts: Sequence[str]) -> str:
        ids = self._marker_ids
        return " ".join(
            f"<[{ids[part]}]>" if part in ids else "/[0-9]{1,6}/" if part == CALL_NUMBER else _literal(part)
            for part in parts
            if part
        )

    def text_without(self, marker: str, ending: str = "") -> str:
        text = f"/(?s:.*){regex_for(ending)}/"
        return self.rule(f"{text} & ~/(?s:.*){regex_for(marker)}(?s:.*)/", prefix="TEXT")

    def text_through(self, parts: Sequence[str]) -> str:
        for index, part in enumerate(parts):
            if part in self._marker_ids:
                return f"{self.text_without(part, ''.join(parts[:index]))} {self.sequence(parts[index:])}"
        return self.rule(f"{_ANY_TEXT} {self.sequence([''.join(parts)])}", attributes="[lazy]")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")  # which Lark refuses


def _has_optional_property(schema: Mapping[str, Any]) -> bool:
    properties = schema.get("properties", {})
    return len(properties) > 1 and not properties.keys() <= set(schema.get("required", ()))


def _is_plain_object(schema: Mapping[str, Any]) -> bool:
    return (
        schema.get("type", "object") == "object"
        and schema.keys() <= _OBJECT_KEYWORDS
        and all(
            schema.get("properties", {}).get(key, False) is not False for key in schema.get("required", ())
        )
    )


def _alternatives(schema: Mapping[str, Any], definitions: Mapping[str, Schema]) -> list[Schema]:
    """The schemas that this one is only a choice between, if it is."""
    kind = schema.get("type")
    if "anyOf" in schema and schema.keys() <= {"anyOf", "type"}:
        members = [member for member in schema["anyOf"] if resolve(member, definitions) is not False]
        resolved = (resolve(member, definitions) for member in members)
        if kind is None or all(
            isinstance(member, dict) and member.get("type") == kind for member in resolved
        ):
            return members
    elif isinstance(kind, list) and schema.keys() <= _OBJECT_KEYWORDS | _ARRAY_KEYWORDS:
        keywords = {"object": _OBJECT_KEYWORDS, "array": _ARRAY_KEYWORDS}
        return [
            {key: schema[key] for key in schema if key in keywords.get(name, ())} | {"type": name}
            for name in kind
        ]
    return []


def _tagged_values(
    schema: Mapping[str, Any], definitions: Mapping[str, Schema]
) -> dict[str, _TaggedValue] | None:
    """A tool's arguments as written between tags, or None if tags cannot enforce all of its schema."""
    properties = schema.get("properties", {})
    if not _is_plain_object(schema) or schema.get("additionalProperties", not properties) is not False:
        return None
    values = {}
    for key, given in properties.items():
        if resolve(given, definitions) is not False:
            if not _PLAIN_KEY.fullmatch(key) or (value := _tagged_value(given, definitions)) is None:
                return None
            values[key] = value
    return values


def _tagged_value(schema: Schema, definitions: Mapping[str, Schema]) -> _TaggedValue | None:
    types: set[str] = set()
    texts: list[str] = []
    is_any_text, pending, seen = False, [schema], set()
    while pending:
        leaf = resolve(pending.pop(), definitions)
        if leaf is False or id(leaf) in seen:
            continue
        if leaf is True:
            return None
        seen.add(id(leaf))
        if leaf.keys() == {"anyOf"}:
            pending += leaf["anyOf"]
            continue
        named = leaf.get("type", [])
        own = {named} if isinstance(named, str) else set(named)
        listed = [leaf["const"]] if "const" in leaf else leaf.get("enum")
        if listed is not None:
            allowed = own | {"integer", "number"} if own & {"integer", "number"} else own
            listed = [value for value in listed if not own or _TYPE_NAMES[type(value)] in allowed]
            own = {_TYPE_NAMES[type(value)] for value in listed}
            texts += [value for value in listed if isinstance(value, str)]
        # A string has no quotes here, so its schema cannot be handed on as JSON's is.
        is_bounded = bool(leaf.keys() - {"type", "const" if "const" in leaf else "enum"})
        if not own or (is_bounded and own <= {"string", "null"}):
            return None
        is_any_text |= "string" in own and listed is None
        types |= own
    if "string" not in types:
        return _TaggedValue(frozenset(types))
    if types - {"string", "null"} or not all(
        text and text.isprintable() and "<" not in text for text in texts
    ):
        return None
    return _TaggedValue(frozenset(types), None if is_any_text else texts)
