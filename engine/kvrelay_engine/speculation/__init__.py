"""Guesses each sequence's next few tokens, so that one step can verify and emit several."""

from kvrelay_engine.speculation.drafter import ComputedStep, Drafter
from kvrelay_engine.speculation.mtp import MtpDrafter
from kvrelay_engine.speculation.ngram import NgramDrafter
from kvrelay_engine.speculation.speculator import Speculator

__all__ = ["ComputedStep", "Drafter", "MtpDrafter", "NgramDrafter", "Speculator"]
