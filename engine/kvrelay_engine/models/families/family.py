from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from kvrelay_engine.models.architecture import ModelConfig
from kvrelay_engine.models.config_file import HfConfig


@dataclass(frozen=True, slots=True)
class Family:
    name: str  # the class that a checkpoint must have been saved from
    defaults: Mapping[str, Any]  # what transformers assumes where config.json is silent
    read: Callable[[HfConfig], ModelConfig]
