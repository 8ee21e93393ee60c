"""From protobuf to the same bodies that HTTP requests have, so that both are validated by the same code."""

from typing import Any

import msgspec
from google.protobuf.message import Message

from kvrelay_protos import inference_pb2 as pb
from kvrelay_router.errors import RequestError
from kvrelay_router.intake.bodies import ChatBody, CompletionBody, TokenizeBody
from kvrelay_router.intake.decoding import convert_body


def generate_body(request: pb.GenerateRequest) -> ChatBody | CompletionBody:
    fields = _fields(request.parameters)
    if request.HasField("chat"):
        if "logprobs" in fields:
            fields |= {"logprobs": True, "top_logprobs": fields["logprobs"]}
        return convert_body(fields | _fields(request.chat), ChatBody)
    prompt = list(request.prompt_token_ids.ids) or request.prompt
    return convert_body(fields | {"prompt": prompt}, CompletionBody)


def tokenize_body(request: pb.TokenizeRequest) -> TokenizeBody:
    fields = _fields(request)
    return convert_body(fields.pop("chat", {}) | fields, TokenizeBody)


def _fields(message: Message) -> dict[str, Any]:
    """Those that are set, as JSON would give them."""
    if isinstance(message, pb.ToolCall):
        return {"id": message.id, "function": {"name": message.name, "arguments": message.arguments}}
    fields = {}
    for field, value in message.ListFields():
        name = field.name.removesuffix("_json")
        if name != field.name:
            fields[name] = _parse(value, name)
        elif name == "logit_bias":
            fields[name] = {str(token_id): bias for token_id, bias in value.items()}
        elif field.is_repeated:
            fields[name] = [_fields(item) if isinstance(item, Message) else item for item in value]
        else:
            fields[name] = _fields(value) if isinstance(value, Message) else value
    return fields


def _parse(text: str, name: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except RecursionError:
        raise RequestError(400, f"{name} is nested too deeply. Flatten it.", param=name) from None
    except ValueError as error:
        raise RequestError(400, f"{name} is not valid JSON: {error}.", param=name) from None
