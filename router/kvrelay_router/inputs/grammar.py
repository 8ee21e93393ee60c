"""Builds and checks the llguidance grammar for a request's constraints and tools."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from kvrelay_router import limits
from kvrelay_router.errors import RequestError
from kvrelay_router.inputs.bodies import Function, GenerationBody, StructuredOutputs
from kvrelay_router.inputs.decoding import decode_object
from kvrelay_router.inputs.tagged_schema import TaggedArgument, tagged_arguments
from kvrelay_router.outputs.answer_parser import Reasoning, ThinkTags
from kvrelay_router.outputs.tool_parsers.format import TagLayout, ToolFormat

# With free white space, a model that has lost its way writes nothing else until max_tokens.
_COMPACT_JSON = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_ANY_TEXT = "/(?s:.*)/"
_CACHED_CHECKS = 128
_THINK = ThinkTags()


class GrammarBuilder:
    """Its methods give Lark expressions, and `finish` makes a grammar of one."""

    def __init__(self, added_ids: Mapping[str, int]) -> None:
        self._added_ids = added_ids
        self._names: dict[str, str] = {}  # of the rules, by their definitions
        self._size = 0

    def constraint(self, body: GenerationBody) -> str | None:
        """What response_format or structured_outputs asks for."""
        given = body.structured_outputs or StructuredOutputs()
        found = []
        if body.response_format and body.response_format.type == "json_object":
            found.append(self._json({"type": "object"}, "response_format"))
        elif body.response_format and body.response_format.type == "json_schema":
            holder = body.response_format.json_schema
            if holder is None or holder.schema is None:
                name = "response_format.json_schema.schema"
                raise RequestError(400, f"{name} is required.", param=name)
            found.append(self._json(holder.schema, "response_format"))
        if given.json is not None:
            name = "structured_outputs.json"
            schema = decode_object(given.json, name) if isinstance(given.json, str) else given.json
            found.append(self._json(schema, name))
        if given.json_object:
            found.append(self._json({"type": "object"}, "structured_outputs.json_object"))
        if given.regex is not None:
            from llguidance import regex_to_lark

            found.append(self._checked(f"/{regex_to_lark(given.regex, 'dw')}/", "structured_outputs.regex"))
        if given.choice is not None:
            pattern = "|".join(map(_regex_for, given.choice))
            found.append(self._checked(f"/({pattern})/", "structured_outputs.choice"))
        if len(found) > 1:
            raise RequestError(
                400,
                "Give only one of response_format and the constraints in structured_outputs.",
                param="structured_outputs",
            )
        return found[0] if found else None

    def calls(self, form: ToolFormat, functions: Sequence[Function], *, parallel: bool) -> str:
        """One call or more, without the opener."""
        layout = form.layout
        call = self._rule(" | ".join(self._call(form, function) for function in functions))
        more = f"({self._sequence(layout.between_calls)} {call})*" if parallel else ""
        return f"{self._sequence(layout.before_calls)} {call} {more} {self._sequence(layout.after_calls)}"

    def opened(self, form: ToolFormat, calls: str) -> str:
        return f"{self._sequence(form.opener_parts)} {calls}"

    def text_or_calls(self, form: ToolFormat, calls: str) -> str:
        if not form.opener:
            return rf"/\s*[^\s{{](?s:.*)/ | {calls}"
        sign = next(filter(self._is_token, form.opener_parts), form.opener)
        return f"{self._text_without(sign)} | {self._text_through(form.opener_parts)} {calls}"

    def finish(self, answer: str, reasoning: Reasoning = Reasoning.NONE, tags: ThinkTags = _THINK) -> str:
        """The constraint starts where reasoning ends."""
        from llguidance import LLMatcher

        start = f"({answer})"
        if reasoning is not Reasoning.NONE:
            thought = rf"{self._text_through([tags.end])} /\n{{1,2}}/?"
            opening = self._sequence([tags.start])
            start = f"{thought} {start}" if reasoning is Reasoning.OPEN else f"({opening} {thought})? {start}"
        rules = [name + definition for definition, name in self._names.items()]
        return LLMatcher.grammar_from_lark("\n".join([f"start: {start}", *rules]))

    def _call(self, form: ToolFormat, function: Function) -> str:
        schema = {"type": "object"} | function.parameters if function.parameters else _NO_ARGUMENTS
        lenient = not function.strict
        expression = _json_expression(schema, lenient)
        self._check(expression, "tools")
        tagged = tagged_arguments(schema) if form.tags else None
        if form.tags and tagged is not None:
            arguments = " ".join(self._tagged(form.tags, argument, lenient) for argument in tagged)
        else:
            arguments = self._rule(expression)
        layout = form.tags if form.tags and tagged is not None else form.layout
        head = self._sequence([*layout.before_name, function.name, *layout.after_name])
        return f"{head} {arguments} {self._sequence(layout.after_arguments)}"

    def _tagged(self, tags: TagLayout, argument: TaggedArgument, lenient: bool) -> str:
        head, tail = [*tags.before_key, argument.key], [tags.value_padding, *tags.value_closer]
        ways = []
        if argument.schema is not None:
            expression = _json_expression(argument.schema, lenient)
            if "$ref" in expression:  # it has its own copy of the definitions
                self._count(expression, "tools")
            value = self._rule(expression)
            ways.append(f"{self._sequence([*head, *tags.before_json])} {value} {self._sequence(tail)}")
        elif argument.is_any_text:
            ways.append(
                f"{self._sequence([*head, *tags.before_text])} {self._text_through(tags.value_closer)}"
            )
        elif argument.texts:
            texts = self._rule(f"/({'|'.join(map(_regex_for, argument.texts))})/")
            ways.append(f"{self._sequence([*head, *tags.before_text])} {texts} {self._sequence(tail)}")
        if argument.may_be_null and not (argument.is_any_text and tags.before_text == tags.before_json):
            ways.append(f'{self._sequence([*head, *tags.before_json])} "null" {self._sequence(tail)}')
        whole = self._rule(f"({' | '.join(ways)}) {self._sequence(tags.after_value)}")
        return whole if argument.is_required else f"{whole}?"

    def _json(self, schema: Mapping[str, Any], name: str) -> str:
        return self._checked(_json_expression(schema, lenient=False), name)

    def _checked(self, expression: str, name: str) -> str:
        self._check(expression, name)
        return self._rule(expression)

    def _check(self, expression: str, name: str) -> None:
        self._count(expression, name)
        if problem := _problem_with(expression):
            raise RequestError(400, f"{name} cannot be used: {problem}.", code="invalid_schema", param=name)

    def _count(self, expression: str, name: str) -> None:
        self._size += len(expression)
        if self._size > limits.MAX_SCHEMA_BYTES:
            raise RequestError(
                400, f"{name} is larger than {limits.MAX_SCHEMA_BYTES} bytes. Simplify it.", param=name
            )

    def _rule(self, expression: str, *, prefix: str = "rule", attributes: str = "") -> str:
        return self._names.setdefault(f"{attributes}: {expression}", f"{prefix}_{len(self._names)}")

    def _sequence(self, parts: Sequence[str]) -> str:
        return " ".join(
            f"<[{self._added_ids[part]}]>" if self._is_token(part) else json.dumps(part, ensure_ascii=False)
            for part in parts
            if part
        )

    def _is_token(self, part: str) -> bool:
        # Some tokenizers have added tokens for white space too.
        return (
            part in self._added_ids and len(part) > 2 and part[0] + part[-1] in ("<>", "[]", "\uff5c\uff5c")
        )

    def _text_without(self, marker: str, ending: str = "") -> str:
        text = f"/(?s:.*){_regex_for(ending)}/"
        return self._rule(f"{text} & ~/(?s:.*){_regex_for(marker)}(?s:.*)/", prefix="TEXT")

    def _text_through(self, parts: Sequence[str]) -> str:
        for index, part in enumerate(parts):
            if self._is_token(part):
                return f"{self._text_without(part, ''.join(parts[:index]))} {self._sequence(parts[index:])}"
        return self._rule(f"{_ANY_TEXT} {self._sequence([''.join(parts)])}", attributes="[lazy]")


def _json_expression(schema: Mapping[str, Any], lenient: bool) -> str:
    options = _COMPACT_JSON | {"lenient": lenient, "coerce_one_of": lenient}
    return "%json " + json.dumps({**schema, "x-guidance": options})


def _regex_for(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]", lambda match: f"\\x{{{ord(match[0]):x}}}", text)


@functools.lru_cache(_CACHED_CHECKS)
def _problem_with(expression: str) -> str | None:
    """llguidance's default limits bound this work, and it releases the GIL."""
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    grammar = LLMatcher.grammar_from_lark(f"start: {expression}")
    # Single bytes stand in for the model's tokens, which would take a second to load.
    matcher = LLMatcher(
        LLTokenizer("byte"), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)
    )
    matcher.compute_bitmask()  # a grammar that nothing satisfies fails only here
    if not matcher.is_error():
        return None
    problem = re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().partition("\n")[0])[:300].rstrip(".:")
    return "no text satisfies it" if problem.startswith("NoExtension") else problem
