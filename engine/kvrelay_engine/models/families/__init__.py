"""The supported model types. Each module here reads a family's config, and says what its layers are."""

from kvrelay_core.config import ModelSource
from kvrelay_core.errors import StartupError
from kvrelay_engine.models.architecture import ModelConfig
from kvrelay_engine.models.config_file import read_config
from kvrelay_engine.models.families import deepseek, granite, llama, qwen3_moe, qwen3_next
from kvrelay_engine.models.families.family import Family

FAMILIES: dict[str, Family] = {  # by model_type
    **llama.FAMILIES,
    **qwen3_moe.FAMILIES,
    **qwen3_next.FAMILIES,
    **granite.FAMILIES,
    **deepseek.FAMILIES,
}


def read_model_config(source: ModelSource) -> ModelConfig:
    config = read_config(source)
    model_type, classes = config.fields.get("model_type"), config.fields.get("architectures")
    family = FAMILIES.get(str(model_type))
    if family is None or (classes and classes != [family.name]):
        supported = ", ".join(known.name for known in FAMILIES.values())
        raise StartupError(
            f"{config.model_name} has the architecture {classes or '(unnamed)'} and model_type "
            f"{model_type!r}, which is not supported. Use one of {supported}."
        )
    return family.read(config.with_defaults(family.defaults))
