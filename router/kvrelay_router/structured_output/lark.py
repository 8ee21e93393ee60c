"""Reads the part of Lark's grammar language that OpenAI's custom tools take."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

from kvrelay_router.structured_output.schema import SchemaError

_TOKEN = re.compile(
    r"""(?P<skipped>[ \t]+|(?://|\#)[^\n]*|\\[ ]*\r?\n)
    | (?P<newline>\r?\n)
    | (?P<string>"(?:\\.|[^"\\\n])*"i?)
    | (?P<regex>/(?:\\.|[^/\\])+/[imslux]*)
    | (?P<name>[A-Za-z_](?:\w|-(?!>))*)
    | (?P<number>-?\d+)
    | (?P<symbol>%\w+|->|\.\.|.)""",
    re.VERBOSE | re.ASCII,
)
_REPEATS = {"?": (0, 1), "*": (0, None), "+": (1, None)}
_INT = "[0-9]+"
_DECIMAL, _EXPONENT = rf"(?:{_INT}\.[0-9]*|\.{_INT})", f"[eE][+-]?{_INT}"
_FLOAT = f"(?:{_INT}{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
# The terminals that `%import common.NAME` gives.
_COMMON = {
    "DIGIT": "[0-9]", "HEXDIGIT": "[0-9A-Fa-f]", "INT": _INT, "SIGNED_INT": f"[+-]?{_INT}",
    "DECIMAL": _DECIMAL, "FLOAT": _FLOAT, "SIGNED_FLOAT": f"[+-]?{_FLOAT}", "NUMBER": f"{_FLOAT}|{_INT}",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|{_INT})", "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]", "UCASE_LETTER": "[A-Z]", "LETTER": "[A-Za-z]", "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*", "WS_INLINE": r"[ \t]+", "WS": r"[ \t\f\r\n]+", "CR": r"\r",
    "LF": r"\n", "NEWLINE": r"(?:\r?\n)+", "SH_COMMENT": "#.*", "CPP_COMMENT": "//.*", "SQL_COMMENT": "--.*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class Pattern:
    regex: str


@dataclass(frozen=True, slots=True)
class Reference:
    name: str


@dataclass(frozen=True, slots=True)
class Repeat:
    body: "Alternatives"
    least: int = 1
    most: int | None = 1


Term = Pattern | Reference | Repeat
Alternatives = tuple[tuple[Term, ...], ...]  # each is a sequence


@dataclass(frozen=True, slots=True)
class Grammar:
    definitions: Mapping[str, Alternatives]  # a terminal's name is in capitals
    ignored: Alternatives = ()  # may come between the terminals of a rule


def regex_for(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]", lambda match: f"\\x{{{ord(match[0]):x}}}", text)


def read_lark(source: str) -> Grammar:
    """Raises SchemaError."""
    return _Reader(source).grammar()


class _Reader:
    def __init__(self, source: str) -> None:
        self._tokens: list[tuple[str, str, int]] = []  # the kind, text and line of each; the next is last
        line = 1
        for match in _TOKEN.finditer(source + "\n\n"):  # a backslash may take the first
            while match[0] == "|" and self._tokens and self._tokens[-1][0] == "newline":
                self._tokens.pop()  # the definition goes on
            if match.lastgroup != "skipped":
                self._tokens.append((match.lastgroup or "", match[0], line))
            line += match[0].count("\n")
        self._tokens.reverse()
        self._definitions: dict[str, Alternatives] = {}
        self._used = {"start": 1}  # each name's line

    def grammar(self) -> Grammar:
        ignored: Alternatives = ()
        while self._tokens:
            if self._accept("%ignore"):
                ignored += self._alternatives()
            elif self._accept("%import"):
                self._import()
            elif self._tokens[-1][0] != "newline":
                self._definition()
            self._take("newline")
        for name, line in self._used.items():
            if name not in self._definitions:
                raise SchemaError(f"line {line}", f"{name[:100]} is not defined", "Define it.")
        return Grammar(self._definitions, ignored)

    def _definition(self) -> None:
        self._accept("!")  # these, a priority and an alias only shape the parse tree
        self._accept("?")
        name = self._take("name")
        if self._accept("."):
            self._take("number")
        self._expect(":")
        self._define(name, self._alternatives())

    def _import(self) -> None:
        self._expect("common")
        if self._accept("("):
            names = [self._take("name")]
            while self._accept(","):
                names.append(self._take("name"))
            self._expect(")")
            aliases = {name: name for name in names}
        else:
            self._expect(".")
            name = self._take("name")
            aliases = {self._take("name") if self._accept("->") else name: name}
        for alias, name in aliases.items():
            if name not in _COMMON:
                raise self._error(f"common has no {name[:100]}")
            self._define(alias, ((Pattern(_COMMON[name]),),))

    def _define(self, name: str, body: Alternatives) -> None:
        if self._definitions.setdefault(name, body) != body:
            raise self._error(f"{name[:100]} is defined twice")

    def _alternatives(self) -> Alternatives:
        sequences: list[list[Term]] = [[]]
        while self._tokens[-1][0] != "newline" and self._tokens[-1][1] not in (")", "]"):
            if self._accept("|"):
                sequences.append([])
            elif self._accept("->"):
                self._take("name")
            else:
                sequences[-1].append(self._repeated(self._atom()))
        return tuple(map(tuple, sequences))

    def _atom(self) -> Term:
        kind, text, line = self._tokens[-1]
        if text in ("(", "["):
            self._tokens.pop()
            body = self._alternatives()
            self._expect(")" if text == "(" else "]")
            return Repeat(body, least=int(text == "("))
        if kind == "regex":
            regex, _, flags = self._take("regex")[1:].rpartition("/")
            return Pattern(f"(?{flags}){regex}" if flags else regex)
        if kind == "string":
            first = self._string()
            if self._accept(".."):
                return Pattern(f"[{first}-{self._string()}]")
            return Pattern(f"(?i){first}" if text.endswith("i") else first)
        self._used.setdefault(self._take("name"), line)
        return Reference(text)

    def _repeated(self, term: Term) -> Term:
        least, most = _REPEATS.get(self._tokens[-1][1], (None, None))
        if least is not None:
            self._tokens.pop()
        elif self._accept("~"):
            least = self._count()
            most = self._count() if self._accept("..") else least
        elif self._accept("{"):
            least = most = 0 if self._tokens[-1][1] == "," else self._count()
            if self._accept(","):
                most = None if self._tokens[-1][1] == "}" else self._count()
            self._expect("}")
        else:
            return term
        return Repeat(((term,),), least, most)

    def _count(self) -> int:
        if not (text := self._take("number")).isdigit() or len(text) > 9:
            raise self._error("a count is out of range")
        return int(text)

    def _string(self) -> str:
        """The next string, as a regular expression."""
        text = self._take("string").removesuffix("i")
        text = re.sub(r"\\(.)", lambda match: {"x": r"\u00", "'": "'"}.get(match[1], match[0]), text)
        try:
            return regex_for(json.loads(text, strict=False))
        except ValueError:
            raise self._error("a string has an unknown escape") from None

    def _accept(self, text: str) -> bool:
        if is_next := self._tokens[-1][1] == text:
            self._tokens.pop()
        return is_next

    def _expect(self, text: str) -> None:
        if not self._accept(text):
            raise self._error(f"{text!r} is expected, not {self._tokens[-1][1][:50]!r}")

    def _take(self, kind: str) -> str:
        if self._tokens[-1][0] != kind:
            raise self._error(f"a {kind} is expected, not {self._tokens[-1][1][:50]!r}")
        return self._tokens.pop()[1]

    def _error(self, problem: str) -> SchemaError:
        remedy = "Use Lark's rules, terminals, %ignore and %import common, without templates or extensions."
        return SchemaError(f"line {self._tokens[-1][2]}", problem, remedy)
