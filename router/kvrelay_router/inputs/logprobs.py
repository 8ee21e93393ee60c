"""Checks what a request asks for in logprobs."""

from collections.abc import Sequence
from typing import TypeVar

import msgspec

from kvrelay_core.request import MAX_TOP_LOGPROBS
from kvrelay_router import limits
from kvrelay_router.errors import RequestError
from kvrelay_router.inputs.bodies import ChatBody, CompletionBody
from kvrelay_router.inputs.sampling import check_token_ids
from kvrelay_router.request import RequestState
from kvrelay_router.served_model import ServedModel

B = TypeVar("B", bound=ChatBody | CompletionBody)


def with_checked_logprobs(body: B, model: ServedModel) -> B:
    """The body, with the vocabulary's size in place of a count of -1."""
    is_chat = isinstance(body, ChatBody)
    if isinstance(body, ChatBody) and body.top_logprobs and not body.logprobs:
        raise RequestError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
    if body.logprob_token_ids:
        check_token_ids(body.logprob_token_ids, model, "logprob_token_ids")
        if body.logprobs is None or body.logprobs is False:
            raise RequestError(
                400, "logprob_token_ids needs `logprobs` to be set.", param="logprob_token_ids"
            )
        if not is_chat and body.max_tokens == 0:
            message = (
                "logprob_token_ids applies to generated tokens, and with a max_tokens of 0 there are none."
            )
            raise RequestError(400, message, param="logprob_token_ids")
    for name in ("top_logprobs" if is_chat else "logprobs", "prompt_logprobs"):
        if (count := getattr(body, name)) == -1:
            body = msgspec.structs.replace(body, **{name: (count := model.vocab_size)})
        if count and count > model.max_logprobs:
            message = f"{name} is {count}, and the limit is {model.max_logprobs} (--max-logprobs)."
            raise RequestError(400, message, code="invalid_value", param=name)
    return body


def check_reply_size(requests: Sequence[RequestState], num_choices: int) -> None:
    params = requests[0].params
    if (num_top := params.prompt_logprobs) is not None:
        _check_count(
            sum(len(each.prompt) for each in requests) * num_choices * (num_top + 1), "prompt_logprobs"
        )
    if (num_top := (params.logprobs or 0) + len(params.logprob_token_ids)) > MAX_TOP_LOGPROBS:
        _check_count(
            sum(each.params.max_tokens for each in requests) * num_choices * (num_top + 1), "logprobs"
        )


def _check_count(count: int, name: str) -> None:
    if count > limits.MAX_LOGPROBS:
        raise RequestError(
            400,
            f"The reply could hold {count} {name.replace('_', ' ')}, and the limit is {limits.MAX_LOGPROBS}. "
            "Ask for fewer tokens, prompts, choices or alternatives.",
            param=name,
        )
