"""The format in which an answer is a Python list of calls."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from typing import Any

from kvrelay_router.outputs.text_stream import Reading, TextStream
from kvrelay_router.outputs.tool_parsers.format import TOOL_NAME, CallLayout, ToolParser
from kvrelay_router.outputs.tool_parsers.json_reader import copy_container

_KEY = re.compile(r"[\w$.-]*")
_PLAIN = re.compile(r"""[^'"()\[\]{},]*""")
_IN_STRING = re.compile(r"""[^'"\\\n]*""")
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


class PythonicToolParser(ToolParser):
    """[f(key="value", other=[1, 2]), g()] as the whole answer. Under a grammar a call is f(**{...})."""

    opener = ""
    opener_parts = ()
    markers = ()
    closers = ("]", "<|python_end|>")
    layout = CallLayout([], ["(**"], [")"], [", "], ["]"], before_calls=["["])
    _is_in_list = False

    @classmethod
    def write_calls(cls, calls: Sequence[tuple[str, str]]) -> str:
        return f"[{', '.join(f'{name}({_keywords(arguments)})' for name, arguments in calls)}]"

    def has_next_call(self) -> Reading[bool]:
        return bool((yield from self.stream.peek(*(f"{name}(" for name in self.tools))))

    def read_call(self) -> Reading[bool]:
        stream = self.stream
        if not self._is_in_list:
            yield from stream.accept("<|python_tag|>", "<|python_start|>")
            if not (yield from stream.accept("[")):
                return False
            self._is_in_list = True
            yield from stream.space()
        if not (
            self.begin_call((yield from stream.read_run(TOOL_NAME))) and (yield from stream.literal("("))
        ):
            return False
        if (yield from stream.accept("**")):
            is_object = (yield from stream.peek("{")) and (
                yield from copy_container(stream, self.write, on_value=self.confirm_call)
            )
            return bool(is_object and (yield from stream.accept(")")))
        return (yield from self._read_keywords())

    def _read_keywords(self) -> Reading[bool]:
        stream, keys = self.stream, set[str]()
        self.write("{")
        while not (yield from stream.accept(")")):
            key = yield from stream.read_run(_KEY)
            if not key or key in keys or not (yield from stream.accept("=")):
                return False
            self.confirm_call()
            if (value := _as_json((yield from _read_value(stream)))) is None:
                return False
            self.write(f"{', ' if keys else ''}{json.dumps(key, ensure_ascii=False)}: {value}")
            keys.add(key)
            if not ((yield from stream.literal(",")) or (yield from stream.peek(")"))):
                return False
        return True


def _read_value(stream: TextStream) -> Reading[str]:
    """Python source, up to the comma or bracket that ends it. Empty if the text ends first."""
    parts: list[str] = []
    depth = 0
    while True:
        yield from stream.copy_run(_PLAIN, parts.append)
        if quote := (yield from stream.literal('"""', "'''", '"', "'")):
            parts += quote, (yield from _read_string(stream, quote)), quote
        elif not (character := (yield from stream.ahead(1))):
            return ""
        elif not depth and character in ",)]}":
            return "".join(parts)
        else:
            depth += (character in "([{") - (character in ")]}")
            parts.append(stream.take(1))


def _read_string(stream: TextStream, quote: str) -> Reading[str]:
    """Its inside. Models leave line breaks unescaped, which Python allows only between triple quotes."""
    parts: list[str] = []
    while True:
        yield from stream.copy_run(_IN_STRING, parts.append)
        if (yield from stream.literal(quote)) or not (following := (yield from stream.ahead(2))):
            return "".join(parts)
        text = stream.take(2 if following[0] == "\\" else 1)
        parts.append("\\n" if text == "\n" and len(quote) == 1 else text)


class _WithJsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def _as_json(source: str) -> str | None:
    """None unless it is a literal that JSON can hold. Nothing is run."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes such as \d, which stay as they are
            tree = ast.parse(source.strip(), mode="eval")
        text = json.dumps(
            ast.literal_eval(_WithJsonConstants().visit(tree)), ensure_ascii=False, allow_nan=False
        )
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None
    return text.encode(errors="replace").decode()  # an escape can spell half of a surrogate pair


def _keywords(arguments: str) -> str:
    try:
        values: dict[str, Any] = json.loads(arguments)
        return ", ".join(f"{key}={value!r}" for key, value in values.items())
    except (ValueError, AttributeError):
        return f"**{arguments}"
