"""From OpenAI's messages to the prompt that the model's chat template makes of them."""

import hashlib
from dataclasses import dataclass
from typing import Any

from kvrelay_router.errors import RequestError
from kvrelay_router.inputs.bodies import ChatBody, FunctionCall, Message, ToolCall
from kvrelay_router.inputs.chat_template import (
    TemplateCapabilities,
    fit_tools,
    fit_turns,
    template_capabilities,
    with_tools_described,
)
from kvrelay_router.inputs.decoding import check_nesting, decode_object
from kvrelay_router.outputs.answer_parser import Reasoning, ThinkTags
from kvrelay_router.outputs.tool_parsers import TOOL_FORMATS, detect_tool_format
from kvrelay_router.outputs.tool_parsers.format import ToolFormat
from kvrelay_router.outputs.tool_parsers.json_formats import Mistral
from kvrelay_router.served_model import ServedModel

_STANDARD_ROLES = ("system", "user", "assistant", "tool")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
# transformers would take these as its own arguments, and not as variables of the template.
_RESERVED_VARIABLES = frozenset({
    "self", "conversation", "conversations", "messages", "tools", "chat_template", "tokenize", "padding",
    "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask",
    "tokenizer_kwargs",
})  # fmt: skip


@dataclass(frozen=True, slots=True)
class ChatPrompt:
    text: str
    reasoning: Reasoning
    think_tags: ThinkTags
    tool_format: ToolFormat | None  # None: the template writes calls in a way that no parser here reads


def render_chat(body: ChatBody, model: ServedModel) -> ChatPrompt:
    template = model.tokenizer.chat_template(with_tools=bool(body.tools))
    if template is None:
        raise RequestError(
            400,
            "This model has no chat template. Use /v1/completions, or start kvrelay with --chat-template.",
            param="messages",
        )
    tool_format = model.tool_format or detect_tool_format(template)
    caps = template_capabilities(model.tokenizer, template, bool(body.tools))
    short_ids = isinstance(tool_format, Mistral)
    turns = [
        _template_message(message, f"messages[{index}]", template, caps, short_ids)
        for index, message in enumerate(body.messages)
    ]
    options = _template_options(body)
    written_format = tool_format or TOOL_FORMATS["hermes"]
    if body.tools and caps.lists_tools:
        options["tools"] = fit_tools(body.tools, caps)
    elif body.tools:
        tool_format = written_format
        turns = with_tools_described(turns, body.tools, tool_format)
    text = model.tokenizer.render_chat(template, fit_turns(turns, caps, written_format), options)
    tags = ThinkTags.of(template)
    reasons = tags.end in template and not options["continue_final_message"]
    return ChatPrompt(text, Reasoning.after(text, tags) if reasons else Reasoning.NONE, tags, tool_format)


def _template_options(body: ChatBody) -> dict[str, Any]:
    continues = bool(body.continue_final_message)
    if continues and body.add_generation_prompt:
        raise RequestError(
            400,
            "continue_final_message and add_generation_prompt cannot both be true.",
            param="continue_final_message",
        )
    variables = body.chat_template_kwargs or {}
    if reserved := variables.keys() & _RESERVED_VARIABLES:
        raise RequestError(
            400, f"chat_template_kwargs cannot set {min(reserved)}.", param="chat_template_kwargs"
        )
    options: dict[str, Any] = {
        "add_generation_prompt": not continues and body.add_generation_prompt is not False,
        "continue_final_message": continues,
        "documents": body.documents,
    }
    thinks = body.enable_thinking
    if body.reasoning_effort:
        options["reasoning_effort"] = body.reasoning_effort
        thinks = body.reasoning_effort != "none" if thinks is None else thinks
    if thinks is not None:
        options |= {"enable_thinking": thinks, "thinking": thinks}  # Qwen's name for it, and DeepSeek's
    return options | variables


def _template_message(
    message: Message, place: str, template: str, caps: TemplateCapabilities, short_ids: bool
) -> dict[str, Any]:
    role = message.role
    if role == "function":
        role = "tool"
    elif role == "developer":
        role = role if caps.takes_developer else "system"
    elif role not in _STANDARD_ROLES and f"'{role}'" not in template and f'"{role}"' not in template:
        raise RequestError(
            400,
            f"{place}.role is {role!r}, which neither OpenAI nor this model's chat template defines.",
            param=f"{place}.role",
        )
    if message.content is None and role not in ("assistant", "tool"):
        raise RequestError(400, f"{place}.content is required.", param=f"{place}.content")
    fields: dict[str, Any] = {"role": role, "content": _text_of(message, place)}
    if message.name:
        fields["name"] = message.name
    if reasoning := message.reasoning or message.reasoning_content:
        fields |= {"reasoning": reasoning, "reasoning_content": reasoning}
    if message.tool_call_id:
        fields["tool_call_id"] = _call_id(message.tool_call_id, short_ids)
    calls = message.tool_calls or ([ToolCall(message.function_call)] if message.function_call else [])
    if calls:
        fields["tool_calls"] = [
            {
                "id": _call_id(call.id or f"call_{index}", short_ids),
                "type": "function",
                "function": {"name": call.function.name, "arguments": _arguments(call.function, place)},
            }
            for index, call in enumerate(calls)
        ]
    return fields


def _text_of(message: Message, place: str) -> str:
    if not isinstance(message.content, list):
        return message.content or message.refusal or ""
    texts = []
    for index, part in enumerate(message.content):
        name = f"{place}.content[{index}]"
        if part.type not in _TEXT_PARTS:
            raise RequestError(
                400,
                f"{name} has the type {part.type[:50]!r}, but only text is supported.",
                code="unsupported_content",
                param=name,
            )
        if (text := part.refusal if part.type == "refusal" else part.text) is None:
            raise RequestError(400, f"{name} has no text.", param=name)
        texts.append(text)
    return "\n".join(texts)


def _arguments(call: FunctionCall, place: str) -> dict[str, Any] | str:
    """Templates expect an object, where OpenAI's messages have a string that holds one."""
    name = f"{place}.tool_calls.function.arguments"
    if isinstance(call.arguments, str):
        try:
            return decode_object(call.arguments, name) if call.arguments.strip() else {}
        except RequestError:  # a model wrote it, and one bad call must not end the conversation for good
            return call.arguments
    check_nesting(call.arguments, name)
    return call.arguments or {}


def _call_id(call_id: str, short: bool) -> str:
    """Mistral's templates insist on nine letters or digits."""
    if not short or (len(call_id) == 9 and call_id.isalnum()):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]
