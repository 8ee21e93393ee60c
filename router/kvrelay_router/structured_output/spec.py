"""What passes between the router and its grammar helpers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from kvrelay_router.outputs.answer_parser import Reasoning, ThinkTags
from kvrelay_router.outputs.tool_parsers.format import ToolFormat

INPUT_KEY = "input"  # the argument that holds a custom tool's text

FormatKind = Literal["json", "regex", "choice", "grammar", "structural_tag"]


class Subject(NamedTuple):
    """The part of a request that an error is about."""

    param: str
    tool: str | None = None

    def __str__(self) -> str:
        return self.param if self.tool is None else f"the parameters of the tool {self.tool!r}"


@dataclass(frozen=True, slots=True)
class OutputFormat:
    """What response_format or structured_outputs asks for."""

    kind: FormatKind
    source: str  # as JSON: a schema, a pattern, a list of texts, a grammar's text or a structural tag
    param: str


@dataclass(frozen=True, slots=True)
class InputGrammar:
    """What a custom tool's text must follow. To the model, the text is a function's one argument."""

    syntax: Literal["lark", "regex"]
    definition: str


@dataclass(frozen=True, slots=True)
class ToolSchema:
    name: str
    source: str  # its parameters, as JSON
    is_strict: bool
    input_grammar: InputGrammar | None = None


@dataclass(frozen=True, slots=True)
class GrammarSpec:
    """All that a request's grammar depends on."""

    output: OutputFormat | None
    tools: tuple[ToolSchema, ...] = ()
    tool_format: ToolFormat | None = None
    must_call: bool = False
    parallel_calls: bool = True
    reasoning: Reasoning = Reasoning.NONE
    think_tags: ThinkTags = ThinkTags()  # noqa: RUF009
    marker_ids: tuple[tuple[str, int], ...] = ()  # the markers that are single tokens
    may_be_cut: bool = False  # by the client's stop strings or tokens, before the grammar is complete

    @property
    def size_bytes(self) -> int:
        grammars = [tool.input_grammar.definition for tool in self.tools if tool.input_grammar]
        return sum(len(part.source) for part in (self.output, *self.tools) if part) + sum(map(len, grammars))

    @property
    def subject(self) -> Subject:
        if len(self.tools) == 1 and not self.output:
            return Subject("tools", self.tools[0].name)
        return Subject(self.output.param if self.output and not self.tools else "tools")


class SchemaCheck(NamedTuple):
    """A schema that a reply could break: its grammar enforces only part of it, or may be cut short."""

    subject: Subject
    schema: str  # as JSON, in the form that `normalize` gives


@dataclass(frozen=True, slots=True)
class CompiledGrammar:
    text: str  # for llguidance
    checks: Mapping[str | None, SchemaCheck]  # by tool; None is for the answer's text
    # By tool, a schema with the types that the grammar gives to arguments between tags, for the parser.
    argument_types: Mapping[str, Mapping[str, Any]]

    @property
    def size_bytes(self) -> int:
        return len(self.text) + sum(len(check.schema) for check in self.checks.values())


class GrammarRefusal(NamedTuple):
    subject: Subject
    message: str
