"""The JSON that the gateway sends. A field that is UNSET is left out."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from kvrelay_router.errors import RequestError
from kvrelay_router.outputs.choice import Finish
from kvrelay_router.reply import Usage

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Error(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(Struct):
    error: Error

    @staticmethod
    def of(error: RequestError) -> "ErrorReply":
        kind = (
            "server_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
        )
        message = error.message.encode(errors="replace").decode()  # it may quote a header or a path
        return ErrorReply(Error(message, kind, error.param, error.code))


class PromptTokensDetails(Struct):
    cached_tokens: int


class CompletionTokensDetails(Struct):
    reasoning_tokens: int


class TokenUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails

    @staticmethod
    def of(usage: Usage) -> "TokenUsage":
        return TokenUsage(
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.prompt_tokens + usage.completion_tokens,
            PromptTokensDetails(usage.cached_tokens),
            CompletionTokensDetails(usage.reasoning_tokens),
        )


class RankedLogprob(Struct):
    logprob: float
    rank: int | None  # None if it is not among the alternatives
    decoded_token: str


PromptLogprobs = list[dict[str, RankedLogprob] | None]


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Finish | None
    token_ids: list[int] | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class Completion(Struct):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: TokenUsage | UnsetType | None = UNSET


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class ChatLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: list[ChatLogprob]
    refusal: None = None


class CalledFunction(Struct):
    arguments: str
    name: str | UnsetType = UNSET


class MessageToolCall(Struct):
    function: CalledFunction
    index: int | UnsetType = UNSET
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET


class AssistantMessage(Struct):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    refusal: UnsetType | None = UNSET
    reasoning: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET  # the same, by the name that DeepSeek's clients read
    tool_calls: list[MessageToolCall] | UnsetType = UNSET


class ChatChoice(Struct, kw_only=True):
    index: int
    message: AssistantMessage | UnsetType = UNSET
    delta: AssistantMessage | UnsetType = UNSET
    logprobs: ChatLogprobs | None
    finish_reason: Finish | None
    token_ids: list[int] | UnsetType = UNSET


class ChatCompletion(Struct):
    id: str
    object: Literal["chat.completion", "chat.completion.chunk"]
    created: int
    model: str
    choices: list[ChatChoice]
    usage: TokenUsage | UnsetType | None = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class Model(Struct):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int | None  # None until a worker has been seen


class ModelList(Struct):
    object: Literal["list"]
    data: list[Model]


class Tokenized(Struct):
    tokens: list[int]
    count: int
    max_model_len: int | None
    token_strs: list[str] | None


class Detokenized(Struct):
    prompt: str


class Status(Struct):
    status: Literal["ok"]


class Workers(Struct):
    workers: list[dict[str, Any]]
