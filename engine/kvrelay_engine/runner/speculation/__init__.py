"""Guesses each sequence's next few tokens, so that one step can verify and emit several."""

from kvrelay_engine.runner.speculation.budget import fit_budget
from kvrelay_engine.runner.speculation.drafter import ComputedStep, DraftTarget
from kvrelay_engine.runner.speculation.speculator import Speculator, draft_model_for

__all__ = ["ComputedStep", "DraftTarget", "Speculator", "draft_model_for", "fit_budget"]
