"""Turns a step's logits into tokens and logprobs."""

from kvrelay_engine.sampling.inputs import GrammarMasks
from kvrelay_engine.sampling.results import Sampled, Scored
from kvrelay_engine.sampling.sampler import Sampler

__all__ = ["GrammarMasks", "Sampled", "Sampler", "Scored"]
