"""The ways in which models write tool calls."""

from kvrelay_router.outputs.tool_parsers.format import ToolFormat
from kvrelay_router.outputs.tool_parsers.json_formats import DeepSeekV3, DeepSeekV31, Hermes, Llama3, Mistral
from kvrelay_router.outputs.tool_parsers.xml_formats import DeepSeekV32, Glm45, Glm47, QwenXml

# By vLLM's names for them.
TOOL_FORMATS: dict[str, ToolFormat] = {
    "hermes": Hermes(),
    "qwen3_xml": QwenXml(),
    "qwen3_coder": QwenXml(),
    "llama3_json": Llama3(),
    "mistral": Mistral(),
    "deepseek_v3": DeepSeekV3(),
    "deepseek_v31": DeepSeekV31(),
    "deepseek_v32": DeepSeekV32(),
    "glm45": Glm45(),
    "glm47": Glm47(),
}

# What a chat template that writes each format contains, the most particular first.
_SIGNS = (
    ("deepseek_v32", (*DeepSeekV32.markers, "function_calls>")),
    ("glm47", ("</arg_key><arg_value>",)),
    ("glm45", ("<arg_key>",)),
    ("qwen3_xml", ("<function=", "<parameter=")),
    ("deepseek_v3", (DeepSeekV3.opener, "```json")),
    ("deepseek_v31", (DeepSeekV3.opener,)),
    ("mistral", (Mistral.opener,)),
    ("hermes", (Hermes.opener,)),
    ("llama3_json", ("<|start_header_id|>", "ipython")),
)


def detect_tool_format(template: str) -> ToolFormat | None:
    names = (name for name, signs in _SIGNS if all(sign in template for sign in signs))
    return TOOL_FORMATS.get(next(names, ""))
