"""Runs the two halves of transformers' model apart: the decoder for every token, the head for a few."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True, slots=True)
class Halves:
    """The names of the modules that bound them. The model itself has an empty name."""

    head: str  # it returns logits
    body: str  # what that calls for the hidden states
    body_output: type  # and what it gets
    decoder: str  # the innermost model, which takes ids and positions
    position_tables: tuple[str, ...]  # BART's kind of decoder does not pass its position_ids on to these

    def decode(self, model: nn.Module, token_ids: Tensor, positions: Tensor) -> Tensor:
        """[num_tokens] to [num_tokens, hidden_size]. Each token is a sequence of its own."""
        with ExitStack() as stack:
            for table in map(model.get_submodule, self.position_tables):
                stack.enter_context(_running(table, partial(_look_up, table.forward, positions)))
            decoder = model.get_submodule(self.decoder)
            output = decoder(input_ids=token_ids[:, None], position_ids=positions[:, None], use_cache=False)
        hidden: Tensor = output[0][:, 0]
        return hidden

    def logits(self, model: nn.Module, hidden: Tensor) -> Tensor:
        """Whatever the model does after its decoder, such as scaling or capping."""
        output = self.body_output(last_hidden_state=hidden[:, None])
        token_ids = hidden.new_empty(len(hidden), 1, dtype=torch.long)  # they go no further than the body
        with _running(model.get_submodule(self.body), lambda *args, **kwargs: output):
            logits: Tensor = model.get_submodule(self.head)(input_ids=token_ids, use_cache=False).logits
        return logits[:, 0]


def is_position_table(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) and "position_ids" in inspect.signature(module.forward).parameters


def _look_up(forward: Callable[..., Tensor], positions: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    arguments = inspect.signature(forward).bind(*args, **kwargs).arguments
    return forward(**arguments | {"position_ids": positions[:, None]}).reshape(len(positions), 1, -1)


@contextmanager
def _running(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
