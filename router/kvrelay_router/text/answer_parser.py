"""Splits a chat answer into reasoning, text and tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from kvrelay_router.text.pieces import Piece, Pieces
from kvrelay_router.text.scanner import Reading, Scanner
from kvrelay_router.text.tools.format import CallReader, EnoughCalls, ToolFormat

THINK_START, THINK_END = "<think>", "</think>"


class Reasoning(Enum):
    """How an answer begins."""

    NONE = auto()
    POSSIBLE = auto()  # the model may open a reasoning section
    OPEN = auto()  # the prompt has opened one

    @staticmethod
    def after(prompt: str) -> "Reasoning":
        """For a model that reasons."""
        ending = prompt[-64:].rstrip()
        if ending.endswith(THINK_START):
            return Reasoning.OPEN
        return Reasoning.NONE if ending.endswith(THINK_END) else Reasoning.POSSIBLE


@dataclass(frozen=True, slots=True)
class AnswerSyntax:
    reasoning: Reasoning = Reasoning.NONE
    tool_format: ToolFormat | None = None
    tools: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # each one's parameter schema
    parallel_calls: bool = True

    @property
    def markers(self) -> tuple[str, ...]:
        """Special tokens that the parser must see."""
        thinking = () if self.reasoning is Reasoning.NONE else (THINK_START, THINK_END)
        return thinking + (self.tool_format.markers if self.tool_format else ())


class AnswerParser:
    def __init__(self, syntax: AnswerSyntax) -> None:
        self.finished = False  # the answer holds all that it may
        self.is_reasoning = False
        self._syntax = syntax
        self._scanner = Scanner()
        self._out = Pieces()
        self._reading = self._read_answer()

    def push(self, text: str, *, last: bool = False) -> list[Piece]:
        self._scanner.feed(text)
        self._scanner.ended = last
        try:
            next(self._reading, None)
        except EnoughCalls:
            self.finished = True
        return self._out.take()

    def _read_answer(self) -> Reading[None]:
        scanner, out, syntax = self._scanner, self._out, self._syntax
        space = ""
        if syntax.reasoning is not Reasoning.NONE:
            space = yield from scanner.space()
            if (yield from scanner.accept(THINK_START)) or syntax.reasoning is Reasoning.OPEN:
                self.is_reasoning = True
                yield from scanner.space()
                yield from scanner.copy_until([THINK_END], out.reasoning, trim=True)
                self.is_reasoning = False
                yield from scanner.space()
                space = ""
        out.text(space)
        if syntax.tool_format is None:
            yield from scanner.copy_until([], out.text)
        else:
            reader = CallReader(scanner, out, syntax.tools, parallel=syntax.parallel_calls)
            yield from syntax.tool_format.read_answer(reader)
