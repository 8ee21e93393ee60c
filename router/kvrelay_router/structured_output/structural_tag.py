"""Writes vLLM's structural tags, in their first form or in XGrammar's, as Lark."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kvrelay_router.structured_output.builder import GrammarBuilder, regex_expression
from kvrelay_router.structured_output.lark import regex_for
from kvrelay_router.structured_output.schema import SchemaError

Text = Annotated[str, Meta(min_length=1)]
Triggers = Annotated[list[Text], Meta(min_length=1)]


class _Format(Struct, tag_field="type", forbid_unknown_fields=True):
    pass


class ConstString(_Format, tag="const_string"):
    value: str


class JsonSchema(_Format, tag="json_schema"):
    json_schema: dict[str, Any] | bool


class AnyText(_Format, tag="any_text"):
    excludes: list[Text] = []


class Regex(_Format, tag="regex"):
    pattern: str


class GrammarFormat(_Format, tag="grammar"):
    grammar: str


class Series(_Format, tag="sequence"):
    elements: Annotated[list["Format"], Meta(min_length=1)]


class Or(_Format, tag="or"):
    elements: Annotated[list["Format"], Meta(min_length=1)]


class Tag(_Format, tag="tag"):
    begin: str
    content: "Format"
    end: str | Annotated[list[str], Meta(min_length=1)]


class TriggeredTags(_Format, tag="triggered_tags"):
    triggers: Triggers
    tags: Annotated[list[Tag], Meta(min_length=1)]
    at_least_one: bool = False
    stop_after_first: bool = False
    excludes: list[Text] = []


class SeparatedTags(_Format, tag="tags_with_separator"):
    tags: Annotated[list[Tag], Meta(min_length=1)]
    separator: str
    at_least_one: bool = False
    stop_after_first: bool = False


Format = (
    ConstString
    | JsonSchema
    | AnyText
    | Regex
    | GrammarFormat
    | Series
    | Or
    | Tag
    | TriggeredTags
    | SeparatedTags
)


class _Structure(Struct):
    begin: str
    end: str
    schema: dict[str, Any] | None = None


class _StructuralTag(Struct):
    format: Format | None = None
    structures: list[_Structure] = []
    triggers: list[Text] = []


class StructuralTagWriter:
    """`json_rule` gives the expression of a schema."""

    def __init__(
        self, builder: GrammarBuilder, marker_ids: Mapping[str, int], json_rule: Callable[[Any], str]
    ) -> None:
        self._builder = builder
        self._marker_ids = marker_ids
        self._json_rule = json_rule
        self._marker = re.compile(f"({'|'.join(map(re.escape, marker_ids)) or '(?!)'})")

    def write(self, source: Any) -> str:
        """Raises SchemaError."""
        try:
            given = msgspec.convert(source, _StructuralTag)
        except msgspec.ValidationError as error:
            raise SchemaError("", str(error)[:300], "Correct it.") from None
        if given.format is None and not (given.structures and given.triggers):
            raise SchemaError("", "it describes no text", "Give format, or structures and triggers.")
        tags = [Tag(each.begin, JsonSchema(each.schema or True), each.end) for each in given.structures]
        return self._followed(given.format or TriggeredTags(given.triggers, tags), "")

    def _followed(self, form: Format, ending: str | None) -> str:
        """The expression of a format and of the text that ends it, which is None if no fixed text does."""
        rule, tail = self._builder.rule, self._text(ending or "")
        match form:
            case ConstString():
                return self._text(form.value + (ending or ""))
            case JsonSchema():
                return f"{rule(self._json_rule(form.json_schema))} {tail}"
            case Regex():
                # As one terminal, since the lexer would not give back an ending that the pattern had taken.
                plain, *rest = self._marker.split(ending or "", maxsplit=1)
                text = rule(f"{regex_expression(form.pattern)} {self._text(plain)}", prefix="TEXT")
                return f"{text} {self._text(''.join(rest))}"
            case GrammarFormat():
                return f"{self._builder.embedded(form.grammar)} {tail}"
            case AnyText():
                return self._free_text(ending, form.excludes)
            case Series():
                return self._series(form.elements, ending)
            case Or():
                return rule(" | ".join(self._followed(each, ending) for each in form.elements))
            case Tag():
                return f"{self._text(form.begin)} {self._inside(form)} {tail}"
            case TriggeredTags():
                return self._triggered(form, ending)
            case SeparatedTags():
                tag = rule(" | ".join(self._followed(each, "") for each in form.tags))
                more = "" if form.stop_after_first else f"({self._text(form.separator)} {tag})*"
                return f"({tag} {more}){'' if form.at_least_one else '?'} {tail}"

    def _series(self, elements: Sequence[Format], ending: str | None) -> str:
        """From the back, so that free text takes the fixed text that follows it as its end."""
        parts = []
        for form in reversed(elements):
            if isinstance(form, ConstString):
                ending = form.value + (ending or "") or ending
            elif isinstance(form, Tag):
                parts.append(f"{self._inside(form)} {self._text(ending or '')}")
                ending = form.begin or None
            else:
                parts.append(self._followed(form, ending))
                ending = None
        return " ".join([self._text(ending or ""), *reversed(parts)])

    def _inside(self, tag: Tag) -> str:
        ends = [tag.end] if isinstance(tag.end, str) else tag.end
        return self._builder.rule(" | ".join(self._followed(tag.content, end) for end in ends))

    def _triggered(self, form: TriggeredTags, ending: str | None) -> str:
        rule, excluded = self._builder.rule, [*form.triggers, *form.excludes]
        ways = []
        for tag in form.tags:
            trigger = next((each for each in form.triggers if tag.begin.startswith(each)), None)
            if trigger is None:
                raise SchemaError("", f"no trigger begins {tag.begin[:100]!r}", "Add one.")
            markers = (
                found.end() for found in self._marker.finditer(tag.begin) if found.start() < len(trigger)
            )
            cut = max([len(trigger), *markers])  # a token cannot be cut in two
            free = self._free_text(tag.begin[:cut], [*excluded, *filter(None, [ending])])
            ways.append(f"{free} {self._text(tag.begin[cut:])} {self._inside(tag)}")
        later = rule(" | ".join(ways))
        first = rule(" | ".join(self._followed(tag, "") for tag in form.tags)) if form.at_least_one else ""
        if form.stop_after_first and first:
            return f"{first} {self._text(ending or '')}"
        rest = self._free_text(ending, excluded)
        if form.stop_after_first:
            return rule(f"{later} {self._text(ending or '')} | {rest}")
        return f"{first} {later}* {rest}"

    def _free_text(self, ending: str | None, excluded: Sequence[str]) -> str:
        """Any text that lacks the excluded ones, up to and with its ending."""
        if ending is None:
            raise SchemaError("", "free text has no fixed text to end it", "Put it last, or before a tag.")
        plain, *rest = self._marker.split(ending, maxsplit=1)
        # With a marker, the text ends at that token. Otherwise only what it ends with may be excluded.
        banned = "|".join(map(regex_for, [*excluded, *rest[:1]]))
        after = "*" if rest or not plain else "+"
        text = f"/(?s:.*){regex_for(plain)}/" + (f" & ~/(?s:.*)({banned})(?s:.{after})/" if banned else "")
        text = self._builder.rule(text, prefix="TEXT")
        if rest or not plain:
            return f"{text} {self._text(''.join(rest))}"
        return self._builder.rule(text, attributes="[lazy]")

    def _text(self, text: str) -> str:
        return self._builder.sequence(self._marker.split(text)) or '""'
