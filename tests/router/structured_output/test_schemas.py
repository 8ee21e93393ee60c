"""What Pydantic and zod emit for ordinary types is served, and a refusal says where and what to do.

zod_schemas.jsonl has the output of `z.toJSONSchema` in zod 4.6, and for zod 3 that of zod-to-json-schema 3.25
and of openai 6.49's `zodResponseFormat`, each for `z.object({value: ...})`. The examples are written by hand.
"""

import datetime
import decimal
import enum
import ipaddress
import json
import random
import sys
import uuid
from collections import deque
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field

from kvrelay_router.errors import RequestError
from kvrelay_router.outputs.tool_parsers import TOOL_FORMATS
from kvrelay_router.structured_output.validation import violation
from tests.router.structured_output.rig import Model, as_format, as_tool


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Pet | None" = None


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


class Tree(BaseModel):
    label: str = ""
    children: list["Tree"] = []


class Point(NamedTuple):
    x: int
    y: float


AN_ID = uuid.UUID("123e4567-e89b-42d3-a456-426614174000")
PYDANTIC_TYPES = {
    "tagged union": (list[Pet], [Dog(friend=Cat()), Cat()]),
    "plain union": (Cat | Dog | int | str | None, Dog()),
    "set": (set[int], {1, 2}),
    "frozenset of enums": (frozenset[Colour], frozenset({Colour.RED})),
    "deque": (deque[bool], deque([True])),
    "dict": (dict[str, list[float]], {"a": [1.5]}),
    "dict of models": (dict[str, Cat], {"a": Cat()}),
    "dict by int": (dict[int, str], {1: "a"}),
    "dict by enum": (dict[Colour, int], {Colour.BLUE: 1}),
    "dict by literal": (dict[Literal["a", "b"], int], {"a": 1}),
    "dict by id": (dict[uuid.UUID, int], {AN_ID: 1}),
    "dict by pattern": (dict[Annotated[str, Field(pattern="^k")], int], {"k1": 1}),
    "dict by length": (dict[Annotated[str, Field(max_length=3)], int], {"abc": 1}),
    "bounded dict": (Annotated[dict[str, int], Field(min_length=2, max_length=3)], {"a": 1, "b": 2}),
    "decimal": (decimal.Decimal, decimal.Decimal("-1.50")),
    "bounded decimal": (pydantic.condecimal(gt=0, max_digits=5, decimal_places=2), decimal.Decimal("12.5")),
    "path": (Path, Path("/a/b")),
    "uuid": (uuid.UUID, AN_ID),
    "uuid4": (pydantic.UUID4, AN_ID),
    "date": (datetime.date, datetime.date(2024, 2, 29)),
    "datetime": (datetime.datetime, datetime.datetime(2023, 12, 31, 1, 2, tzinfo=datetime.UTC)),
    "time": (datetime.time, datetime.time(1, 2, tzinfo=datetime.UTC)),
    "timedelta": (datetime.timedelta, datetime.timedelta(days=1)),
    "url": (pydantic.HttpUrl, "https://example.org/"),
    "address": (pydantic.IPvAnyAddress, ipaddress.ip_address("::1")),
    "network": (ipaddress.IPv4Network, ipaddress.ip_network("10.0.0.0/8")),
    "bytes": (bytes, b"ab"),
    "secret": (pydantic.SecretStr, "a"),
    "bounded int": (pydantic.conint(gt=-5, le=100, multiple_of=5), 15),
    "bounded float": (pydantic.confloat(ge=0, lt=1, multiple_of=0.125), 0.375),
    "bounded text": (pydantic.constr(min_length=1, max_length=5, pattern=r"^\w+$"), "a_1"),
    "tuple": (tuple[int, str, Colour], (1, "a", Colour.RED)),
    "open tuple": (tuple[int, ...], (1, 2)),
    "empty tuple": (tuple[()], ()),
    "named tuple": (Point, Point(1, 2.5)),
    "bounded list": (pydantic.conlist(Cat, min_length=2, max_length=3), [Cat(), Cat()]),
    "recursion": (Tree, Tree(children=[Tree(label="a")])),
    "any": (Any, {"a": [None]}),
    "json value": (pydantic.JsonValue, {"a": [1]}),
}


def cases():
    for name, (kind, value) in PYDANTIC_TYPES.items():
        holder = pydantic.create_model("Holder", value=(kind, ...), note=(str | None, None))
        yield pytest.param(holder.model_json_schema(), holder(value=value).model_dump(mode="json"), id=name)
    yield pytest.param(Tree.model_json_schema(), Tree(children=[Tree()]).model_dump(), id="recursive root")
    for line in Path(__file__).with_name("zod_schemas.jsonl").read_text().splitlines():
        case = json.loads(line)
        yield pytest.param(case["schema"], case["example"], id=case["name"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("markers"), "added")


def problem(prompt, name, text):
    return violation(prompt.checks[name].schema, text) if name in prompt.checks else None


def assert_follows(schema, value):
    source = json.dumps(schema)
    # Python's jsonschema knows neither OpenAPI's dialect nor \p, and divides in binary.
    if not any(sign in source for sign in ('"nullable"', 'Minimum": true', "\\\\p{", "multipleOf")):
        jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)(schema).validate(value)


@pytest.mark.parametrize(("schema", "example"), list(cases()))
def test_an_ordinary_type_is_served_and_never_silently_broken(model, schema, example):
    text, rng = json.dumps(example, ensure_ascii=False), random.Random(0)
    call = TOOL_FORMATS["hermes"].write_calls([("edit", text)])
    assert model.accepts(text, **as_format(schema))
    assert model.accepts(call, **as_tool(schema, strict=False))
    assert not model.prompt(**as_tool(schema, strict=False)).checks
    for name, fields in [
        (None, as_format(schema)),
        ("edit", as_tool(schema)),
        ("edit", as_tool(schema) | {"parser": "qwen3_xml"}),
    ]:
        prompt = model.prompt(reasoning_effort="none", **fields)
        assert problem(prompt, name, text) is None
        message, _ = model.random_answer(prompt, rng)
        written = message.calls[0].arguments if name else message.text
        if problem(prompt, name, written) is None:
            assert_follows(schema, json.loads(written))


def value(schema, **more):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"]} | more


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "array", "uniqueItems": True}, [1, 2], [1, 1]),
        ({"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z]+$"}, "a.b@c", ".a@c"),
        ({"type": "string", "pattern": r"^(a|b)\1$"}, "aa", "ab"),
        ({"type": "string", "pattern": r"\bcat\b"}, "a cat", "cats"),
        ({"oneOf": [{"type": "integer"}, {"minimum": 2}]}, 1, 3),
        ({"type": "integer", "not": {"const": 3}}, 2, 3),
        ({"type": "number", "not": {"multipleOf": 0.1}}, 0.35, 0.3),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, -(2**63), 2**63),
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, 2**62, 2**64),
        ({"type": "integer", "maximum": 2**53 + 3}, 2**53, 2**53 + 4),
        ({"type": "number", "minimum": -3.4028234663852886e38, "maximum": 3.4028234663852886e38}, 1.5, 1e39),
        ({"type": "integer", "enum": [5, 1234567890123456789]}, 1234567890123456789, 1234567890123456768),
        ({"const": {"id": [2**53 + 1]}}, {"id": [2**53 + 1]}, {"id": [2**53]}),
        ({"type": "array", "contains": {"const": 1}}, [2, 1], [2]),
        ({"type": "object", "propertyNames": {"maxLength": 1}}, {"a": 1}, {"ab": 1}),
        ({"type": "object", "dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"if": {"type": "string"}, "then": {"minLength": 2}}, "ab", "a"),
        ({"patternProperties": {"a": {"type": "integer"}, "b": {"minimum": 2}}}, {"ab": 2}, {"ab": 1}),
        ({"properties": {"a": {}, "b": {}, "c": {}}, "minProperties": 2}, {"a": 1, "c": 1}, {"b": 1}),
    ],
)
def test_what_decoding_cannot_enforce_is_found_afterwards(model, schema, good, bad):
    fields = as_format(value(schema) | {"x-guidance": {"lenient": True}})
    good, bad, prompt = json.dumps({"v": good}), json.dumps({"v": bad}), model.prompt(**fields)
    assert model.accepts(good, **fields)
    assert problem(prompt, None, good) is None
    assert "at $.v" in problem(prompt, None, bad)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (value({"propertyNames": {"type": "string"}, "additionalProperties": {"const": 1}}), {}, {"a": 2}),
        (value({"propertyNames": {"enum": ["a"]}}), {"a": 1}, {"b": 1}),
        (value({"propertyNames": {"pattern": "^k"}}), {"k1": 1}, {"b": 1}),
        (value({"properties": {"a": {"type": "integer", "required": True}}}), {"a": 1}, {}),
        (value({"type": "string", "format": "date"}), "2000-02-29", "1900-02-29"),
        (value({"type": "string", "format": "date"}), "0001-01-01", "0000-01-01"),
        (value({"type": "string", "format": "uuid4"}), str(AN_ID), str(uuid.UUID(int=0))),
        (value({"$ref": "#n"}, definitions={"n": {"$anchor": "n", "type": "integer"}}), 1, "a"),
        (value({"$ref": "n.json"}, **{"$id": "urn:a", "$defs": {"n": {"$id": "n.json", "const": 1}}}), 1, 2),
        (value({"$ref": "#/$defs/a~1b%20c"}, **{"$defs": {"a/b c": {"type": "null"}}}), None, 1),
    ],
)  # fmt: skip
def test_what_decoding_enforces_needs_no_check(model, schema, good, bad):
    fields = as_format(schema)
    assert not model.prompt(**fields).checks
    assert model.accepts(json.dumps({"v": good}), **fields)
    assert not model.accepts(json.dumps({"v": bad}), **fields)


@pytest.mark.parametrize(
    ("schema", "example"),
    [
        ({"type": "number", "minimum": -sys.float_info.max, "maximum": sys.float_info.max}, 1.5),
        ({"type": "number", "exclusiveMinimum": 5e-324}, 1.5),
        ({"type": ["integer", "null"], "exclusiveMinimum": 0, "exclusiveMaximum": 2**63}, 2**62),
        ({"type": "array", "maxItems": 2**53 - 1, "items": {"type": "string", "maxLength": 2**53 - 1}}, [""]),
        ({"properties": {"none": {"enum": []}, "a": {}, "\x7f": {}}}, {"a": 1}),
    ],
)
def test_extreme_bounds_and_empty_optional_enums_are_served(model, schema, example):
    text = json.dumps({"v": example})
    assert model.accepts(text, **as_format(value(schema)))
    assert model.accepts(TOOL_FORMATS["hermes"].write_calls([("edit", text)]), **as_tool(value(schema)))


def test_a_member_of_a_tagged_union_must_write_its_tag(model):
    fields = as_format(pydantic.TypeAdapter(Pet).json_schema())
    assert model.accepts('{"kind": "cat"}', **fields)
    assert not model.accepts('{"lives": 1}', **fields)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"$ref": "http://127.0.0.1:1/a.json"}, r"at #/properties/v/\$ref: .* Put its target in \$defs"),
        ({"type": "text"}, "at #/properties/v/type: .* Correct"),
        ({"type": "string", "pattern": "("}, "at #/properties/v: its pattern .* Correct"),
        (
            value({"type": "integer", "minimum": 2, "maximum": 1}),
            "at #/properties/v/properties/v: .* Correct",
        ),
    ],
)
def test_a_refusal_names_the_tool_the_place_and_a_remedy(model, schema, words):
    tools = [as_tool(value({}), name="first")["tools"][0], as_tool(value(schema))["tools"][0]]
    with pytest.raises(RequestError, match=f"the tool 'edit' {words}"):
        model.prompt(tools=tools)
    with pytest.raises(RequestError, match=f"response_format {words}"):
        model.prompt(**as_format(value(schema)))
