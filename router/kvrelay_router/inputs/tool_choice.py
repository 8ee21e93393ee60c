"""What a request's format and tools mean for its grammar and for the parsing of its answer."""

import functools
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from typing import Any, ClassVar

import msgspec

from kvrelay_router import limits
from kvrelay_router.errors import RequestError
from kvrelay_router.inputs.bodies import (
    ChatBody,
    Function,
    GenerationBody,
    NamedToolChoice,
    StructuredOutputs,
)
from kvrelay_router.inputs.conversation import ChatPrompt
from kvrelay_router.inputs.decoding import decode_object
from kvrelay_router.outputs.answer_parser import GEMMA_TAGS, AnswerSyntax, Reasoning
from kvrelay_router.outputs.tool_parsers import TOOL_FORMATS
from kvrelay_router.outputs.tool_parsers.format import ToolFormat
from kvrelay_router.structured_output.spec import (
    FormatKind,
    GrammarSpec,
    InputGrammar,
    OutputFormat,
    ToolSchema,
)

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class RestrictedChatBody(ChatBody, kw_only=True):
    """A chat with limits on its calls that only the Responses API can state."""

    format_param: ClassVar[str] = "text.format"

    allowed_tools: frozenset[str] | None  # the prompt still lists the others, and so stays cached
    input_grammars: Mapping[str, InputGrammar]  # by tool


def plan_completion(body: GenerationBody, added_ids: Mapping[str, int]) -> GrammarSpec | None:
    if (output := _output_format(body)) is None:
        return None
    marker_ids = _marker_ids((), output, added_ids)
    return _if_supported(GrammarSpec(output, marker_ids=marker_ids, may_be_cut=_has_stops(body)))


def plan_answer(
    body: ChatBody, prompt: ChatPrompt, added_ids: Mapping[str, int]
) -> tuple[AnswerSyntax | None, GrammarSpec | None]:
    """The answer's syntax, if it is more than text, and its grammar, if it is constrained."""
    functions, output = _callable_functions(body), _output_format(body)
    reasoning, tags = prompt.reasoning, prompt.think_tags
    must_call = bool(functions) and body.tool_choice not in (None, "auto")
    if functions and prompt.tool_format is None and not must_call:
        raise RequestError(
            400,
            "This model's way of writing tool calls was not recognised. Start kvrelay with "
            '--tool-call-parser, or set tool_choice to "required" or to one function.',
            param="tool_choice",
        )
    form = (prompt.tool_format or TOOL_FORMATS["hermes"]) if functions else None
    parallel = body.parallel_tool_calls is not False and not isinstance(body.tool_choice, NamedToolChoice)
    spec = None
    grammars = body.input_grammars if isinstance(body, RestrictedChatBody) else {}
    is_narrowed = 0 < len(functions) < len(body.tools or ())
    if must_call or output or is_narrowed or any(each.strict or each.name in grammars for each in functions):
        tools = tuple(
            ToolSchema(
                each.name,
                json.dumps(each.parameters or _NO_ARGUMENTS),
                bool(each.strict),
                grammars.get(each.name),
            )
            for each in functions
        )
        markers = (*tags.markers, *(_parts_of(form) if form else ()))
        marker_ids = _marker_ids(markers, output, added_ids)
        spec = _if_supported(
            GrammarSpec(
                output, tools, form, must_call, parallel, reasoning, tags, marker_ids, _has_stops(body)
            )
        )
    if tags == GEMMA_TAGS and reasoning is Reasoning.NONE and not (spec or body.continue_final_message):
        reasoning = Reasoning.POSSIBLE  # it often repeats the empty thought that its prompt ends with
    if form is None and reasoning is Reasoning.NONE:
        return None, spec
    schemas = {function.name: function.parameters or {} for function in functions}
    has_tokens = all(marker in added_ids for marker in tags.markers)
    return AnswerSyntax(reasoning, form, schemas, parallel, tags, spec is not None, has_tokens), spec


def _output_format(body: GenerationBody) -> OutputFormat | None:
    given = body.structured_outputs or StructuredOutputs()
    found: list[tuple[FormatKind, Any, str]] = []
    if body.response_format and body.response_format.type == "json_object":
        found.append(("json", {"type": "object"}, body.format_param))
    elif body.response_format and body.response_format.type == "json_schema":
        holder = body.response_format.json_schema
        if holder is None or holder.schema is None:
            name = "response_format.json_schema.schema"
            raise RequestError(400, f"{name} is required.", param=name)
        found.append(("json", holder.schema, body.format_param))
    elif body.response_format and body.response_format.type == "structural_tag":
        found.append(("structural_tag", msgspec.to_builtins(body.response_format), "response_format"))
    if (tag := given.structural_tag) is not None:
        name = "structured_outputs.structural_tag"
        found.append(("structural_tag", decode_object(tag, name) if isinstance(tag, str) else tag, name))
    if given.grammar is not None:
        found.append(("grammar", given.grammar, "structured_outputs.grammar"))
    if given.json is not None:
        name = "structured_outputs.json"
        schema = decode_object(given.json, name) if isinstance(given.json, str) else given.json
        found.append(("json", schema, name))
    if given.json_object:
        found.append(("json", {"type": "object"}, "structured_outputs.json_object"))
    if given.regex is not None:
        found.append(("regex", given.regex, "structured_outputs.regex"))
    if given.choice is not None:
        found.append(("choice", given.choice, "structured_outputs.choice"))
    if len(found) > 1:
        raise RequestError(
            400,
            f"Give only one of {body.format_param} and the constraints in structured_outputs.",
            param="structured_outputs",
        )
    return next((OutputFormat(kind, json.dumps(source), param) for kind, source, param in found), None)


def _callable_functions(body: ChatBody) -> list[Function]:
    functions = [] if body.tool_choice == "none" else [tool.function for tool in body.tools or ()]
    if isinstance(body, RestrictedChatBody) and body.allowed_tools is not None:
        functions = [function for function in functions if function.name in body.allowed_tools]
    if isinstance(body.tool_choice, NamedToolChoice):
        name = body.tool_choice.function.name
        functions = [function for function in functions if function.name == name]
        if not functions:
            raise RequestError(
                400, f"tool_choice names {name[:100]!r}, which is not in tools.", param="tool_choice"
            )
    if body.tool_choice == "required" and not functions:
        raise RequestError(400, 'tool_choice is "required", but there are no tools.', param="tool_choice")
    return functions


def _has_stops(body: GenerationBody) -> bool:
    return bool(body.stop or body.stop_token_ids)


def _if_supported(spec: GrammarSpec) -> GrammarSpec:
    name = spec.subject.param
    if sys.platform != "linux":  # whose limits on a process are what keeps a grammar within its budget
        message = f"Constrained output needs a server that runs on Linux. Use one, or leave out {name}."
        raise RequestError(400, message, code="unsupported_parameter", param=name)
    if spec.size_bytes > limits.MAX_SCHEMA_BYTES:
        message = f"{name} is larger than {limits.MAX_SCHEMA_BYTES} bytes. Simplify it."
        raise RequestError(400, message, code="invalid_schema", param=name)
    return spec


@functools.cache
def _parts_of(form: ToolFormat) -> list[str]:
    """Every string of which the format's calls are made."""
    fields = (
        form.opener_parts,
        [form.string_quote],
        *astuple(form.layout),
        *(astuple(form.tags) if form.tags else ()),
    )
    return sorted({part for parts in fields for part in parts})


def _marker_ids(
    parts: Sequence[str], output: OutputFormat | None, added_ids: Mapping[str, int]
) -> tuple[tuple[str, int], ...]:
    """Of the parts, and of the tokens that a structural tag spells, those that are single tokens."""
    if output and output.kind == "structural_tag":
        parts = [*parts, *(text for text in added_ids if json.dumps(text)[1:-1] in output.source)]
    return tuple((part, added_ids[part]) for part in parts if _is_marker(part, added_ids))


def _is_marker(part: str, added_ids: Mapping[str, int]) -> bool:
    # Some tokenizers have added tokens for white space too.
    return part in added_ids and len(part) > 2 and part[0] + part[-1] in ("<>", "[]", "\uff5c\uff5c")
