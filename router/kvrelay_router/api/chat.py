"""The replies of /v1/chat/completions."""

from collections.abc import Sequence

from msgspec import UNSET, UnsetType

from kvrelay_router.api import logprobs, shapes
from kvrelay_router.api.encoder import ChunkEncoder
from kvrelay_router.outputs.choice import Delta
from kvrelay_router.outputs.message import CallPart, MessageBuilder
from kvrelay_router.reply import Reply
from kvrelay_router.served_model import ServedModel


class ChatEncoder(ChunkEncoder):
    def __init__(self, reply: Reply, model: ServedModel) -> None:
        super().__init__(reply, model)
        self._messages = [MessageBuilder(reply.job.id, index) for index in range(reply.num_choices)]

    def whole(self, choices: Sequence[Delta]) -> shapes.ChatCompletion:
        return self._completion(choices, shapes.TokenUsage.of(self._reply.usage()), streamed=False)

    def _chunk(
        self, deltas: Sequence[Delta], usage: shapes.TokenUsage | UnsetType | None
    ) -> shapes.ChatCompletion:
        return self._completion(deltas, usage, streamed=True)

    def _completion(
        self, deltas: Sequence[Delta], usage: shapes.TokenUsage | UnsetType | None, *, streamed: bool
    ) -> shapes.ChatCompletion:
        job, generation = self._reply.job, self._reply.generation_of(0)
        completion = shapes.ChatCompletion(
            job.id,
            "chat.completion.chunk" if streamed else "chat.completion",
            self._created,
            self._model.name,
            [self._choice(delta, streamed) for delta in deltas],
            usage,
        )
        if deltas and deltas[0].is_first and job.body.return_token_ids:
            completion.prompt_token_ids = list(generation.request.prompt_ids)
        if deltas and deltas[0].is_first and (num_top := job.body.prompt_logprobs) is not None:
            vocabulary = self._model.tokenizer.vocabulary
            completion.prompt_logprobs = logprobs.prompt_logprobs(generation, num_top, vocabulary)
        return completion

    def _choice(self, delta: Delta, streamed: bool) -> shapes.ChatChoice:
        part = self._messages[delta.index].gather(delta.all_pieces())
        message = shapes.AssistantMessage(
            role="assistant" if delta.is_first else UNSET,
            content=part.text if part.text or delta.is_first else UNSET,
            reasoning=part.reasoning or UNSET,
            reasoning_content=part.reasoning or UNSET,
            tool_calls=[_tool_call(call, streamed) for call in part.calls] or UNSET,
        )
        choice = shapes.ChatChoice(index=delta.index, logprobs=None, finish_reason=delta.finish)
        if streamed:
            choice.delta = message
        else:
            choice.message = message
            message.content, message.refusal = part.text or (None if part.calls else ""), None
        if self._reply.generation_of(0).request.params.logprobs is not None:
            vocabulary = self._model.tokenizer.vocabulary
            choice.logprobs = logprobs.chat_logprobs(delta.token_ids, delta.logprobs, vocabulary)
        if self._reply.job.body.return_token_ids:
            choice.token_ids = delta.token_ids
        return choice


def _tool_call(call: CallPart, streamed: bool) -> shapes.MessageToolCall:
    return shapes.MessageToolCall(
        shapes.CalledFunction(call.arguments, call.name or UNSET),
        index=call.index if streamed else UNSET,
        id=call.id or UNSET,
        type="function" if call.id else UNSET,
    )
