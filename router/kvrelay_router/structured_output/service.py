"""What a router's helper processes do: compile a request's grammar, and check a finished reply."""

import functools
import json
import re
import resource
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from kvrelay_core.grammar import UNSATISFIABLE, compile_grammar, matcher_problem, warm_up
from kvrelay_router.outputs.answer_parser import HARMONY_TAGS
from kvrelay_router.structured_output.answers import harmony_answer, plain_answer
from kvrelay_router.structured_output.builder import (
    GrammarBuilder,
    choice_expression,
    json_expression,
    regex_expression,
)
from kvrelay_router.structured_output.input_terminal import InputTerminal
from kvrelay_router.structured_output.lark import Grammar, Pattern, read_lark
from kvrelay_router.structured_output.schema import (
    PLACE,
    Leniency,
    Relaxation,
    Schema,
    SchemaError,
    normalize,
    resolve,
    subschemas,
)
from kvrelay_router.structured_output.spec import (
    CompiledGrammar,
    GrammarRefusal,
    GrammarSpec,
    InputGrammar,
    OutputFormat,
    SchemaCheck,
    Subject,
)
from kvrelay_router.structured_output.structural_tag import StructuralTagWriter
from kvrelay_router.structured_output.validation import check_patterns, violation
from kvrelay_rpc.helpers.child import HelperService

_STACK_BYTES = 6 << 20  # less than a worker's, so that a schema that is too deep for one is refused here
_MAX_GRAMMAR_BYTES = 8 << 20
_CACHED_SCHEMAS = 256
# Single bytes stand in for the model's tokens, which take a second to load, and one token for all markers.
_BYTES, _BYTES_MARKER = LLTokenizer("byte"), "<[256]>"


class GrammarService(HelperService):
    _subject: Subject  # what is being compiled

    def set_up_process(self) -> None:
        warm_up(_BYTES)
        sys.setrecursionlimit(20_000)
        soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
        resource.setrlimit(
            resource.RLIMIT_STACK, (_STACK_BYTES if soft < 0 else min(soft, _STACK_BYTES), hard)
        )

    def compile(self, spec: GrammarSpec) -> CompiledGrammar | GrammarRefusal:
        self._subject = spec.subject
        try:
            return self._compile(spec)
        except SchemaError as error:
            place = f" at {error.place[:300]}" if error.place else ""
            message = f"Cannot use {self._subject}{place}: {error.problem}. {error.remedy}"
            return GrammarRefusal(self._subject, message)

    def check(self, texts: Sequence[tuple[SchemaCheck, str]]) -> GrammarRefusal | None:
        for (subject, schema), text in texts:
            if problem := violation(schema, text):
                return GrammarRefusal(subject, f"The model's reply breaks {subject}: {problem}")
        return None

    def _compile(self, spec: GrammarSpec) -> CompiledGrammar:
        builder, answer, calls = GrammarBuilder(dict(spec.marker_ids)), None, None
        is_harmony = spec.think_tags == HARMONY_TAGS
        checks: dict[str | None, SchemaCheck] = {}
        if spec.output is not None:
            self._work_on(Subject(spec.output.param), spec)
            answer = builder.rule(self._format(builder, spec.output, spec, checks))
        if spec.tool_format is not None:
            tools: dict[str, Relaxation | Grammar] = {}
            for tool in spec.tools:
                self._work_on(Subject("tools", tool.name), spec)
                tools[tool.name] = self._schema(tool.source, spec, checks if tool.is_strict else None)
                if tool.input_grammar is not None:
                    tools[tool.name] = _read_input_grammar(tool.input_grammar)
            self._work_on(spec.subject, spec)
            # In Harmony a call ends the answer.
            calls = builder.calls(spec.tool_format, tools, parallel=spec.parallel_calls and not is_harmony)
        grammar = builder.finish(
            (harmony_answer if is_harmony else plain_answer)(builder, spec, answer, calls)
        )
        if len(grammar) > _MAX_GRAMMAR_BYTES:
            raise SchemaError("", f"the grammar is over {_MAX_GRAMMAR_BYTES >> 20} MiB", "Simplify it.")
        is_checked = not spec.tools and spec.output and spec.output.kind not in ("grammar", "structural_tag")
        if not is_checked and (problem := _problem(re.sub(r"<\[\d+\]>", _BYTES_MARKER, grammar))):
            for tool in spec.tools if len(spec.tools) > 1 else ():  # this raises for the one at fault
                self._work_on(Subject("tools", tool.name), spec)
                self._compile(replace(spec, output=None, tools=(tool,)))
            self._work_on(spec.subject, spec)
            raise SchemaError("", problem, "Correct or simplify it.")
        return CompiledGrammar(grammar, checks, builder.argument_types)

    def _work_on(self, subject: Subject, spec: GrammarSpec) -> None:
        if subject != self._subject and spec.tools:
            self.report_progress(subject)
        self._subject = subject

    def _format(
        self,
        builder: GrammarBuilder,
        output: OutputFormat,
        spec: GrammarSpec,
        checks: dict[str | None, SchemaCheck],
    ) -> str:
        if output.kind == "json":
            relaxed = self._schema(output.source, spec, checks)
            return json_expression(relaxed.root, relaxed.definitions)
        source = json.loads(output.source)
        if output.kind == "grammar":
            return builder.embedded(source)
        if output.kind == "structural_tag":
            return StructuralTagWriter(builder, dict(spec.marker_ids), _exact_json).write(source)
        expression = regex_expression(source) if output.kind == "regex" else choice_expression(source)
        if problem := _expression_problem(expression):
            raise SchemaError("", problem, "Write it without lookarounds and backreferences, or correct it.")
        return expression

    def _schema(
        self, source: str, spec: GrammarSpec, checks: dict[str | None, SchemaCheck] | None
    ) -> Relaxation:
        normal, relaxed = _enforceable(source)
        if checks is not None and (spec.may_be_cut or not relaxed.is_exact):
            check_patterns(normal)
            checks[self._subject.tool] = SchemaCheck(self._subject, json.dumps(normal))
        return relaxed


@functools.lru_cache(_CACHED_SCHEMAS)
def _read_input_grammar(given: InputGrammar) -> Grammar:
    """Raises SchemaError for a fault that would otherwise show only when no single tool is in hand."""
    is_lark = given.syntax == "lark"
    grammar = read_lark(given.definition) if is_lark else Grammar({"start": ((Pattern(given.definition),),)})
    InputTerminal(grammar, lambda _: "UNUSED", in_json=True).write()
    return grammar


@functools.lru_cache(_CACHED_SCHEMAS)
def _enforceable(source: str) -> tuple[dict[str, Any], Relaxation]:
    """The schema normalised, and as much of it as llguidance accepts."""
    normal = normalize(json.loads(source))
    relaxed, problem = _relax(normal)
    if problem is not None:
        raise SchemaError(_place_of(problem, normal), problem)
    return normal, relaxed


def _exact_json(schema: Schema) -> str:
    """For JSON inside other text, which no check of the finished reply could find."""
    _, relaxed = _enforceable(json.dumps({} if schema is True else schema))
    if not relaxed.is_exact:
        raise SchemaError("", "a schema in it has keywords that a grammar cannot enforce", "Leave them out.")
    return json_expression(relaxed.root, relaxed.definitions)


def _relax(normal: Mapping[str, Any]) -> tuple[Relaxation, str | None]:
    for leniency in Leniency:
        relaxed = Relaxation(normal, leniency)
        problem = _expression_problem(json_expression(relaxed.root, relaxed.definitions))
        if problem in (None, UNSATISFIABLE):
            break
    return relaxed, problem


def _place_of(problem: str, normal: Mapping[str, Any]) -> str:
    """The innermost schema that has the same problem by itself."""
    definitions, seen = normal["$defs"], set()
    culprit: Mapping[str, Any] = normal
    while True:
        inner: list[Schema] = [*subschemas(dict(culprit))]
        if "$ref" in culprit:
            inner.append(resolve({"$ref": culprit["$ref"]}, definitions))
        for schema in inner:
            if isinstance(schema, dict) and id(schema) not in seen:
                seen.add(id(schema))
                if _relax(schema | {"$defs": definitions})[1] == problem:
                    culprit = schema
                    break
        else:
            return culprit.get(PLACE, "#")


def _expression_problem(expression: str) -> str | None:
    return _problem(LLMatcher.grammar_from_lark(f"start: {expression}"))


def _problem(grammar: str) -> str | None:
    return matcher_problem(compile_grammar(_BYTES, grammar))
