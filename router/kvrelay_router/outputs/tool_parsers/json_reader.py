"""Copies JSON from a model's text as it arrives. What it writes is valid JSON, or the beginning of some.

It mends the slips that have one meaning: a line break inside a string, an unescaped backslash, a trailing
comma, Python's constants, and brackets left open before a closing tag. It also reads Gemma's notation.
"""

import json
import re
from collections.abc import Callable

from kvrelay_router.outputs.text_stream import Reading, Sink, TextStream

_SPACE = re.compile(r"[ \t\r\n]*")
_PLAIN_CHARACTERS = re.compile(r'[^"\\\x00-\x1f]*')
_WORD = re.compile(r"[\w+.-]*")
_SCALAR = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?|true|false|null")
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_UNICODE_ESCAPE = re.compile(r"u[0-9A-Fa-f]{4}")
# A regular expression's \. or \d. Not a Windows path, in which \n and \t would be misread too.
_BARE_BACKSLASH = re.compile(r"\W|[dswDSW](?![A-Za-z])")
_BARE_KEY = re.compile(r'[^:,{}\[\]<"\n]*')
_CLOSING = {"{": "}", "[": "]"}


def copy_container(
    stream: TextStream,
    write: Sink,
    closers: tuple[str, ...] = (),
    on_value: Callable[[], None] = lambda: None,
    quote: str = "",
) -> Reading[str | None]:
    """Copy the object or array that comes next, without its last bracket, which is returned.

    None if it is broken or cut short. `on_value` is called as each value inside it begins.
    With a `quote`, a string may also be between two of those, without escapes, and a key may be bare.
    """
    open_brackets: list[str] = []  # what closes each, innermost last
    expected, comma = "value", ""
    while True:
        space = yield from stream.read_run(_SPACE)
        character = yield from stream.ahead(1)
        may_close = expected in ("member", "comma")
        if may_close and character == open_brackets[-1]:
            stream.take(1)
            write(space)
            if len(open_brackets) == 1:
                return character
            write(open_brackets.pop())
            expected, comma = "comma", ""
        elif expected == "comma" and (yield from stream.peek(*closers)):
            write("".join(reversed(open_brackets[1:])))
            return open_brackets[0]
        elif expected in ("comma", "colon"):
            if not (yield from stream.literal("," if expected == "comma" else ":")):
                return None
            if expected == "comma":
                expected, comma = "member", space + ","
            else:
                expected = "value"
                write(space + ":")
        else:
            write(comma + space)
            is_key, comma = expected == "member" and open_brackets[-1] == "}", ""
            if open_brackets and not is_key and character in ('"', *quote[:1], *_CLOSING):
                on_value()
            if character in _CLOSING and not is_key:
                write(stream.take(1))
                open_brackets.append(_CLOSING[character])
                expected = "member"
            elif (yield from _copy_leaf(stream, write, quote, closers, is_key=is_key)):
                expected = "colon" if is_key else "comma"
                if not is_key:
                    on_value()
            else:
                return None


def _copy_leaf(
    stream: TextStream, write: Sink, quote: str, closers: tuple[str, ...], *, is_key: bool
) -> Reading[bool]:
    if not quote or (yield from stream.peek('"')):
        return (yield from copy_string(stream, write) if is_key else copy_scalar(stream, write))
    if (yield from stream.literal(quote)):
        return (yield from _copy_raw_string(stream, write, quote, closers))
    start = stream.offset
    if not is_key and (yield from copy_scalar(stream, write)):
        return True
    stream.seek(start)
    word = (yield from stream.read_run(_BARE_KEY if is_key else _WORD)).strip()
    if is_valid := bool(word) and (is_key or word[0].isalpha()):  # a word that lacks its quotes
        write(json.dumps(word, ensure_ascii=False))
    return is_valid


def _copy_raw_string(stream: TextStream, write: Sink, quote: str, closers: tuple[str, ...]) -> Reading[bool]:
    """Copy what follows an opening `quote`. It may hold whole strings, as it does if it quotes a call."""
    last = ""

    def add(text: str) -> None:
        nonlocal last
        last = text[-1:] or last
        write(json.dumps(text, ensure_ascii=False)[1:-1])

    write('"')
    while (yield from stream.copy_until((quote,), add)):
        may_open = last in (":", ",", "[") and (yield from stream.ahead(1)).strip()
        if not may_open or (yield from stream.peek(*",:]}", *closers)):
            write('"')
            return True
        add(quote)
        if (yield from stream.copy_until((quote,), add)):
            add(quote)
    return False


def copy_scalar(stream: TextStream, write: Sink) -> Reading[bool]:
    """Copy the string, number or constant that comes next. False if there is none."""
    if (yield from stream.peek('"')):
        return (yield from copy_string(stream, write))
    word = yield from stream.read_run(_WORD)
    word = _PYTHON_CONSTANTS.get(word, word)
    if is_valid := bool(_SCALAR.fullmatch(word)):
        write(word)
    return is_valid


def copy_string(stream: TextStream, write: Sink) -> Reading[bool]:
    """Copy the string that comes next, with its quotes. False if there is none, or it does not end."""
    if not (yield from stream.literal('"')):
        return False
    write('"')
    while True:
        yield from stream.copy_run(_PLAIN_CHARACTERS, write)
        character = stream.take(1)
        if character in ('"', ""):
            write(character)
            return bool(character)
        if character != "\\":
            write(json.dumps(character)[1:-1])
        elif escaped := (yield from stream.literal(*'"n\\/bfrt')):
            write("\\" + escaped)
        elif (yield from stream.literal("'")):
            write("'")
        elif _UNICODE_ESCAPE.match(following := (yield from stream.ahead(5))):
            write("\\" + stream.take(5))
        elif _BARE_BACKSLASH.match(following):
            write("\\\\")
        else:
            if len(following) < 5:
                stream.take()  # the text was cut inside the escape
            return False


def read_string(stream: TextStream) -> Reading[str | None]:
    parts: list[str] = []
    if not (yield from copy_string(stream, parts.append)):
        return None
    # Through UTF-8, because an escape can spell half of a surrogate pair.
    return json.loads("".join(parts)).encode(errors="replace").decode()
