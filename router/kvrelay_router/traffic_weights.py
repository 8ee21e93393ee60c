"""The weights by which the versions of a name share its traffic, from their settings and from a file."""

import asyncio
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from kvrelay_core.config import RouterConfig
from kvrelay_core.errors import StartupError
from kvrelay_rpc.user_files import read_text, tidy_yaml, yaml_errors

logger = logging.getLogger(__name__)

_POLL_S = 0.25


class TrafficWeights:
    def __init__(self, models: Sequence[RouterConfig]) -> None:
        self._models = models
        self._path = models[0].traffic_weights
        self.problem: str | None = None  # with the file's latest contents
        self.by_label: dict[str, float] = {}  # only for the names that have several versions
        self._written: Mapping[str, float] = {}  # the file's part of those
        self._apply(_read(self._path, may_be_empty=True) if self._path else {})

    async def follow(self) -> None:
        """Rereads --traffic-weights for as long as it runs."""
        applied: Mapping[str, float] | str | None = None
        last_seen = applied
        while self._path:
            await asyncio.sleep(_POLL_S)
            seen: Mapping[str, float] | str
            try:
                seen = await asyncio.to_thread(_read, self._path, may_be_empty=not self._written)
            except StartupError as error:
                seen = str(error)
            if seen == last_seen and seen != applied:  # two looks, so that half a save moves no traffic
                applied = seen
                self._update(seen)
            last_seen = seen

    def _update(self, seen: Mapping[str, float] | str) -> None:
        try:
            if isinstance(seen, str):
                raise StartupError(seen)
            self._apply(seen)
        except StartupError as error:
            self.problem = f"{error} The earlier weights stay in force."
            logger.error("%s", self.problem)

    def _apply(self, written: Mapping[str, float]) -> None:
        weights = {}
        for name in dict.fromkeys(model.served_model_name for model in self._models):
            versions = [model for model in self._models if model.served_model_name == name]
            if len(versions) == 1:
                continue
            for model in versions:
                if (weight := written.get(model.label, model.traffic_weight)) is None:
                    raise StartupError(
                        f"{name} has several versions, and {model.label} has no weight. Give it a "
                        f"--traffic-weight, or the line `{model.label}: WEIGHT` in --traffic-weights."
                    )
                weights[model.label] = weight
            if not any(weights[model.label] for model in versions):
                raise StartupError(f"Every version of {name} has the weight 0. Give one of them more.")
        if weights != self.by_label:
            logger.info("Traffic weights: %s.", ", ".join(f"{label} {n:g}" for label, n in weights.items()))
        # No error, since during a rollout the file names a version that only some routers have.
        unknown = ", ".join(sorted(written.keys() - {model.label for model in self._models}))
        problem = f"{self._path} names {unknown}, which this router does not serve." if unknown else None
        if problem and problem != self.problem:
            logger.warning("%s", problem)
        self.by_label, self._written, self.problem = weights, written, problem


def _read(path: Path, *, may_be_empty: bool) -> dict[str, float]:
    text = read_text(path, "file of traffic weights")
    if not (text.strip() or may_be_empty):  # a save that failed must not undo a rollback
        raise StartupError(f"{path} is empty. To go back to each --traffic-weight, write `{{}}` in it.")
    with yaml_errors(path, "NAME@VERSION"):
        root = yaml.compose(tidy_yaml(text), yaml.SafeLoader)
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise StartupError(f"{path} must hold lines of `NAME@VERSION: WEIGHT`, with a space after the colon.")
    weights = {}
    for label, weight in root.value:
        where = f"{path}, line {label.start_mark.line + 1},"
        if not isinstance(label.value, str) or not re.fullmatch(r"\d{1,9}(\.\d+)?", str(weight.value)):
            raise StartupError(f"{where} must be `NAME@VERSION: WEIGHT`, with a number from 0 up, such as 5.")
        if label.value in weights:
            raise StartupError(f"{where} repeats {label.value}. Keep one.")
        weights[label.value] = float(weight.value)
    return weights
