"""Checks a finished reply against a normalised schema."""

import functools
import json
import math
import re
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from kvrelay_router.structured_output.schema import PATTERN_TOKEN, PLACE, SchemaError, walk

_MAX_MESSAGE_CHARS = 300


def check_patterns(normal: Mapping[str, Any]) -> None:
    """Raises SchemaError if `violation` could not run one of the schema's patterns."""
    for schema in walk(dict(normal), *normal["$defs"].values()):
        try:
            _compile(schema.get("pattern", ""))
            for pattern in schema.get("patternProperties", ()):
                re.compile(pattern)  # jsonschema runs these itself
        except (re.error, regex.error, OverflowError) as error:
            raise SchemaError(schema[PLACE], f"its pattern is not a regular expression ({error})") from None


def violation(schema: str, text: str) -> str | None:
    """How `text` breaks the schema, if it does."""
    try:
        value = json.loads(text)
    except ValueError:
        return "it is not whole JSON. A stop string or a stop token may have cut it: remove those."
    if (error := best_match(_validator(schema).iter_errors(value))) is None:
        return None
    return (
        f"at {error.json_path[:_MAX_MESSAGE_CHARS]}, {error.message[:_MAX_MESSAGE_CHARS]}. "
        f"This {error.validator} can be checked only once the reply is finished. "
        "Send the request again, state the rule in the prompt, or remove it from the schema."
    )


@functools.lru_cache(16)
def _validator(schema: str) -> Any:
    kind = validators.extend(Draft202012Validator, {"pattern": _pattern, "multipleOf": _multiple_of})
    return kind(json.loads(schema), registry=Registry(), format_checker=Draft202012Validator.FORMAT_CHECKER)


def _compile(pattern: str) -> "regex.Pattern[str]":
    """As in JavaScript, which has \\p{...}, and whose $ does not match before a last line break."""
    return regex.compile(
        "".join(r"\Z" if token == "$" else token for token in PATTERN_TOKEN.findall(pattern))
    )


def _pattern(_: Any, pattern: str, value: Any, __: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _compile(pattern).search(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _multiple_of(validator: Any, step: float, value: Any, _: Any) -> Iterator[ValidationError]:
    """In decimal, since in binary 0.3 is no multiple of 0.1."""
    if validator.is_type(value, "number") and (
        abs(value) == math.inf or Fraction(str(value)) % Fraction(str(step))
    ):
        yield ValidationError(f"{value!r} is not a multiple of {step!r}")
