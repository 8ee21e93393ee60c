"""Keeps a client's text from becoming the tokens with which a chat template delimits turns and tool results.

A template's output does not say which characters came from the client. So where the client's text could be
part of a delimiter, the template is rendered again with a mark inside that text. A delimiter that is still
whole then is the template's own. One that appears only when the marks are removed is tokenised as text.
"""

import functools
import re
import secrets
from collections.abc import Iterable
from typing import Any, TypeVar

import jinja2
from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend

from kvrelay_router import limits
from kvrelay_router.encoder import TextEncoder
from kvrelay_router.errors import RequestError
from kvrelay_router.inputs.chat_template import ChatTemplate
from kvrelay_router.outputs.answer_parser import GEMMA_TAGS, HARMONY_TAGS

T = TypeVar("T")

_WORDS = re.compile(r"[\w\s]*")
_SWITCH = re.compile(r"/\w+")  # such as GLM's /nothink, which users type
_PUNCTUATION = re.compile(r"^\W+|\W+$")


class Mark:
    """One request's mark: digits, which no filter of a template changes, and which its prompt lacks."""

    def __init__(self, prompt: str) -> None:
        self.text = ""
        while self.text in prompt:
            self.text = f"9{secrets.randbits(30):010o}"  # with one 9, so that two marks cannot overlap
        self._num_left = limits.MAX_TOKENIZED

    def after_each(self, characters: Iterable[str], text: str) -> str:
        for character in characters:
            self._num_left -= text.count(character)
            if self._num_left < 0:
                message = f"The request has more than {limits.MAX_TOKENIZED} brackets. Send less at once."
                raise RequestError(400, message, param="messages")
            text = text.replace(character, character + self.text)
        return text


class DelimiterGuard:
    """Marks and encodes the prompts of one template. Get it from `delimiter_guard`."""

    def __init__(self, template: ChatTemplate, end_token_ids: frozenset[int]) -> None:
        self._tokenizer = template.tokenizer
        self.delimiters = delimiters = _delimiters(template, end_token_ids)
        self._delimiter = re.compile(_any_of(delimiters))
        self._beginnings = tuple({text[:end] for text in delimiters for end in range(1, len(text))})
        # A template may write a name between brackets of its own, as in "<" + key + ">".
        names = filter(None, (_PUNCTUATION.sub("", text) for text in delimiters))
        self._name = re.compile(rf"\s*+(?=\W{{0,3}}(?:{_any_of(names)})(?!\w))\S")
        self._removed = _removed_strings(template.source)
        self._openers = {text[0] for text in delimiters}
        # Templates look for these in an answer. Gemma's and Harmony's are never sent back inside one.
        self._think_tags = () if template.think_tags in (GEMMA_TAGS, HARMONY_TAGS) else template.think_tags
        self._aliases = {text: f"<{secrets.token_hex(16)}>" for text in delimiters}
        backend, self._real_ids = self._aliased_backend()
        self._encoder = TextEncoder(backend)
        # A normaliser such as NFKC makes delimiters of other characters, where no mark would be.
        normalizer = backend.normalizer
        self._is_normalized = bool(normalizer) and "\uff21" not in normalizer.normalize_str("\uff21")

    def marked(self, value: T, mark: Mark, *, may_think: bool = False) -> T:
        """A copy of a JSON value, marked wherever one of its strings could be part of a delimiter.

        With `may_think` it is a message's content, which keeps its think tags.
        """
        result: Any = value
        if isinstance(value, str):
            if (
                self._delimiter.search(value)
                or value.rstrip().endswith(self._beginnings)
                or any(text in value for text in self._removed)  # what is on its two sides may be joined
            ):
                result = mark.after_each(self._openers, value)
                for tag in self._think_tags:
                    if may_think or tag not in self.delimiters:
                        result = result.replace(tag[0] + mark.text + tag[1:], tag)
            if name := self._name.match(value):
                result = result[: name.end()] + mark.text + result[name.end() :]
        elif isinstance(value, dict):
            result = {self.marked(key, mark): self.marked(item, mark) for key, item in value.items()}
        elif isinstance(value, list):
            result = [self.marked(item, mark) for item in value]
        return result

    def marked_values(self, fields: dict[str, Any], mark: Mark) -> dict[str, Any]:
        """For keys that are the API's. Templates look them up, though a delimiter may have the same name."""
        return {key: self.marked(value, mark) for key, value in fields.items()}

    def encode(self, text: str, marked_text: str, mark: str, scope: str | None) -> list[int]:
        """The ids of a prompt that was rendered without marks and with them."""
        if self._is_normalized or (marked_text is not text and not self._adds_none(text, marked_text, mark)):
            aliased = self._delimiter.sub(lambda match: self._aliases[match[0]], marked_text)
            ids = self._encoder.encode(aliased.replace(mark, ""), scope)
            return [real for token_id in ids for real in self._real_ids.get(token_id, (token_id,))]
        return self._tokenizer.encode(text, add_special_tokens=False, scope=scope)

    def _adds_none(self, text: str, marked_text: str, mark: str) -> bool:
        """Whether the client's text makes no delimiter. Marks can change what the template itself writes."""
        find = self._delimiter.findall
        return find(text) == find(marked_text) == find(marked_text.replace(mark, ""))

    def _aliased_backend(self) -> tuple[Any, dict[int, list[int]]]:
        """A tokenizer that knows the delimiters only by their aliases, and what its ids stand for."""
        original = self._tokenizer.backend
        backend: Any = Backend(original.model)  # shared, not copied
        for step in ("normalizer", "pre_tokenizer"):
            if getattr(original, step):
                setattr(backend, step, getattr(original, step))
        added = original.get_added_tokens_decoder()
        names = {token_id: self._aliases.get(t.content, t.content) for token_id, t in added.items()}
        options = ("single_word", "lstrip", "rstrip", "normalized")
        backend.add_tokens(
            [AddedToken(names[i], **{name: getattr(t, name) for name in options}) for i, t in added.items()]
        )
        real_ids = {backend.token_to_id(name): [token_id] for token_id, name in names.items()}
        for text in self.delimiters:
            # A SentencePiece model has its delimiters among its ordinary tokens too.
            if (token_id := original.model.token_to_id(text)) is not None:
                real_ids[token_id] = [t.id for character in text for t in original.model.tokenize(character)]
        return backend, real_ids


delimiter_guard = functools.cache(DelimiterGuard)


def _delimiters(template: ChatTemplate, end_token_ids: frozenset[int]) -> frozenset[str]:
    """The added tokens that the template writes, or that begin or end a text.

    Think tags and the markers of a call are left out, unless the format reserves them: they are part of an
    answer, which clients send back.
    """
    vocabulary = template.tokenizer.vocabulary
    markers = {*template.think_tags.markers, *template.written_format.markers}
    reserved = markers if template.written_format.reserves_markers else set()
    boundaries = {*end_token_ids, template.tokenizer.begin_token_id}
    return frozenset(
        text
        for text, token_id in vocabulary.added_ids.items()
        if (text in template.own_text or text in reserved or token_id in boundaries)
        and (token_id in vocabulary.special_ids or not _WORDS.fullmatch(text))
        and len(text.strip()) > 1
        and not _SWITCH.fullmatch(text)
    ) - (markers - reserved)


def _removed_strings(source: str) -> set[str]:
    """The strings that a template gives to replace() or split()."""
    tokens = list(jinja2.Environment().lexer.tokenize(source))
    return {
        argument.value
        for name, argument in zip(tokens, tokens[2:], strict=False)
        if name.value in ("replace", "split") and argument.type == "string"
    }


def _any_of(texts: Iterable[str]) -> str:
    """A pattern that matches the longest of the texts, and nothing if there are none."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
