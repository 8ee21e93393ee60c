"""Judges a stream against the same request's undisturbed stream."""

import math
from enum import StrEnum

from kvrelay_cli.commands.chaos.client import ChaosClient, ChoiceOutput, StreamResult
from kvrelay_cli.commands.chaos.workload import Body

TIE = 1e-4  # in logits
_LOGPROB_TOLERANCE = 1e-3


class Verdict(StrEnum):
    SAME = "same"
    TIE = "tie"
    DIFFERENT = "different"
    LOST = "lost"


async def judge(
    body: Body, expected: StreamResult, actual: StreamResult, undisturbed: ChaosClient | None
) -> Verdict:
    """With no `undisturbed` server to ask, nothing counts as a tie."""
    if actual.error is not None:
        return Verdict.LOST
    verdict = Verdict.SAME
    for index, (wanted, got) in enumerate(zip(expected.outputs, actual.outputs, strict=True)):
        if not _is_same(wanted, got):
            if undisturbed is None or not await _is_tie(body, index, wanted, got, undisturbed):
                return Verdict.DIFFERENT
            verdict = Verdict.TIE
    return verdict


def _is_same(wanted: ChoiceOutput, got: ChoiceOutput) -> bool:
    return (
        (wanted.token_ids, wanted.text, wanted.finish_reason) == (got.token_ids, got.text, got.finish_reason)
        and len(wanted.logprobs) == len(got.logprobs)
        and all(
            math.isclose(a, b, abs_tol=_LOGPROB_TOLERANCE)
            for a, b in zip(wanted.logprobs, got.logprobs, strict=True)
        )
    )


async def _is_tie(
    body: Body, index: int, wanted: ChoiceOutput, got: ChoiceOutput, undisturbed: ChaosClient
) -> bool:
    """Whether closing the gap between the first two tokens that differ by TIE makes the other one win.

    Asking the server covers sampling, penalties and grammars too, where logprobs alone show no tie.
    """
    pairs = enumerate(zip(wanted.token_ids, got.token_ids, strict=False))
    position = next((position for position, (a, b) in pairs if a != b), None)
    if position is None:
        return False
    bias = dict(body.get("logit_bias", {}))
    for token_id, nudge in ((wanted.token_ids[position], -TIE / 2), (got.token_ids[position], TIE / 2)):
        bias[token_id] = bias.get(token_id, 0) + nudge
    nudged = await undisturbed.stream({**body, "logit_bias": bias})
    return nudged.outputs[index].token_ids[: position + 1] == got.token_ids[: position + 1]
