"""Writes a custom tool's grammar as one terminal, for plain text or for the inside of a JSON string.

As rules it could not be embedded: llguidance's lexer never backs up, so /.+/ would take the backslash of the
escaped line break that should end it, or the tag that closes the argument. One terminal has no such seams,
but it cannot nest without limit.
"""

import functools
import json
import re
from collections.abc import Callable, Iterator

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from kvrelay_router.structured_output.lark import (
    Alternatives,
    Grammar,
    Pattern,
    Reference,
    Repeat,
    Term,
    regex_for,
)
from kvrelay_router.structured_output.schema import SchemaError

_MAX_DEPTH = 16  # of a rule inside itself
_ESCAPED = '"\\' + "".join(map(chr, range(0x20)))  # in JSON
_ESCAPED_CLASS = r'["\\\x00-\x1f]'
_REGEX_TOKEN = re.compile(
    r"""(?P<group>\((?:\?P?<\w+>|\?(?P<flags>[A-Za-z-]*)[:)])?)
    | (?P<syntax>[)|*+?^$]|\{[^}]*\}|\\[AzbB])
    | (?P<character>\\[pPxuU]\{[^}]*\}|\\[pP].|\\x..|\\u....|\\U.{8}|\\.|[^\[])
    | (?P<set>\[)""",
    re.VERBOSE | re.DOTALL,
)
_SET_TOKEN = re.compile(r"(?P<open>\[\^?\]?)|(?P<close>\])|\\.", re.DOTALL)
_BYTES = LLTokenizer("byte")


class InputTerminal:
    """`define` gives a name to a terminal's expression."""

    def __init__(self, grammar: Grammar, define: Callable[[str], str], *, in_json: bool) -> None:
        self._define = define
        self._in_json = in_json
        self._definitions = {name: _with_loops(name, body) for name, body in grammar.definitions.items()}
        self._definitions["%IGNORE"] = grammar.ignored
        self._recursions: set[tuple[str, str]] = set()  # the references that close a circle, by their owners
        self._terminals: dict[tuple[str, int], str | None] = {}
        self._gap = ""  # what may come before each terminal of a rule

    def write(self) -> str:
        """The terminal's name. Raises SchemaError."""
        seen: set[str] = set()
        for root in ("start", "%IGNORE"):
            self._find_recursions(root, set(), seen)
        ignored = self._terminal("%IGNORE", 0)
        self._gap = f"{ignored}* " if ignored else ""
        if (start := self._terminal("start", _MAX_DEPTH)) is None:
            raise SchemaError("", "no text satisfies it", "Give each rule a way to end.")
        return self._define(f"{start} {self._gap}")

    def _find_recursions(self, name: str, path: set[str], seen: set[str]) -> None:
        seen.add(name)
        path.add(name)
        for used in _references(self._definitions[name]):
            if used in path:
                self._recursions.add((name, used))
            elif used not in seen:
                self._find_recursions(used, path, seen)
        path.remove(name)

    def _terminal(self, name: str, depth: int) -> str | None:
        """None, here and below, if it has no text that nests at most `depth` deep."""
        if depth >= 0 and (name, depth) not in self._terminals:
            expression = self._alternatives(self._definitions[name], name, depth)
            self._terminals[name, depth] = expression and self._define(expression)
        return self._terminals.get((name, depth))

    def _alternatives(self, body: Alternatives, owner: str, depth: int) -> str | None:
        ways = []
        for sequence in body:
            terms = [self._term(term, owner, depth) for term in sequence]
            if None not in terms:
                ways.append(" ".join(filter(None, terms)) or '""')
        return " | ".join(ways) or None

    def _term(self, term: Term, owner: str, depth: int) -> str | None:
        if isinstance(term, Repeat):
            if term.most == 0 or (body := self._alternatives(term.body, owner, depth)) is None:
                return None if term.least else '""'
            return f"({body}){{{term.least},{'' if term.most is None else term.most}}}"
        gap = "" if owner.isupper() else self._gap
        if isinstance(term, Reference):
            name = self._terminal(term.name, depth - ((owner, term.name) in self._recursions))
            return name and gap * term.name.isupper() + name
        regex = regex_to_lark(term.regex, "dw")
        return gap + self._define(f"/{_in_json(regex) if self._in_json else regex}/" if regex else '""')


def _with_loops(name: str, body: Alternatives) -> Alternatives:
    """A rule that begins or ends with itself is a list, whose length must not count as nesting."""
    own = (Reference(name),)
    tails = tuple(way[1:] for way in body if way[:1] == own)
    heads = tuple(way[:-1] for way in body if way[-1:] == own and way[:1] != own)
    rest = tuple(way for way in body if own not in (way[:1], way[-1:]))
    if not (heads or tails):
        return _factored(body)
    first: tuple[Term, ...] = ()
    if heads and len({way[:1] for way in heads + rest}) == 1:  # (a b)* a is a (b a)*, which needs no guess
        first = heads[0][:1]
        heads, rest = tuple(way[1:] + first for way in heads), tuple(way[1:] for way in rest)
    return ((*first, Repeat(heads, 0, None), Repeat(_factored(rest)), Repeat(tails, 0, None)),)


def _factored(body: Alternatives) -> Alternatives:
    """Joins the alternatives that begin alike. Following both would double the work at each depth."""
    endings: dict[tuple[Term, ...], list[tuple[Term, ...]]] = {}
    for way in body:
        endings.setdefault(way[:1], []).append(way[1:])
    return tuple(
        (*first, Repeat(_factored(tuple(ways)))) if first and len(ways) > 1 else first + ways[0]
        for first, ways in endings.items()
    )


def _references(body: Alternatives) -> Iterator[str]:
    for term in (term for sequence in body for term in sequence):
        if not isinstance(term, Pattern):
            yield from _references(term.body) if isinstance(term, Repeat) else [term.name]


@functools.lru_cache(1024)
def _in_json(regex: str) -> str:
    """The regular expression for the same texts, as a JSON string spells them."""
    parts, position = [], 0
    dot_is_any = [False]  # in each open group
    while token := _REGEX_TOKEN.match(regex, position):
        position = _end_of_set(regex, position) if token["set"] else token.end()
        text = regex[token.start() : position]
        if token["group"]:
            on, _, off = (token["flags"] or "").partition("-")
            if "x" in on or "u" in off:
                raise SchemaError("", "a pattern has the flag x or -u", "Write it without.")
            is_any = "s" in on or (dot_is_any[-1] and "s" not in off)
            if text.endswith(")"):
                dot_is_any.pop()
            dot_is_any.append(is_any)
        elif text == ")":
            dot_is_any = dot_is_any[:-1] or dot_is_any
        elif text == ".":
            text = _character_in_json(r"[\s\S]" if dot_is_any[-1] else r"[^\n]")
        elif not token["syntax"] and not text.isalnum():
            text = _character_in_json(text)
        parts.append(text)
    return "".join(parts)


def _end_of_set(regex: str, start: int) -> int:
    depth = 0
    for token in _SET_TOKEN.finditer(regex, start):
        depth += bool(token["open"]) - bool(token["close"])
        if not depth:
            return token.end()
    return len(regex)


@functools.lru_cache(1024)
def _character_in_json(regex: str) -> str:
    """`regex` matches one character. llguidance is asked which, and reports it later if it is malformed."""
    matcher = LLMatcher(_BYTES, LLMatcher.grammar_from_lark(f"start: /{regex}/"), log_level=0)
    is_allowed = matcher.compute_logit_bias()
    escapes = [regex_for(json.dumps(each)[1:-1]) for each in _ESCAPED if is_allowed[ord(each)]]
    if matcher.is_error() or not escapes:
        return regex
    return f"(?:[{regex}--{_ESCAPED_CLASS}]|(?-i:{'|'.join(escapes)}))"
