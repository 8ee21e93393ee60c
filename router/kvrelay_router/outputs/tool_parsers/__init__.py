"""The tool parsers, one for each way in which models write calls."""

from kvrelay_router.outputs.tool_parsers.format import ToolFormat
from kvrelay_router.outputs.tool_parsers.json_formats import (
    DeepSeekV3ToolParser,
    DeepSeekV31ToolParser,
    GraniteToolParser,
    HermesToolParser,
    Llama3ToolParser,
    MistralToolParser,
)
from kvrelay_router.outputs.tool_parsers.pythonic import PythonicToolParser
from kvrelay_router.outputs.tool_parsers.xml_formats import (
    DeepSeekV32ToolParser,
    Glm45ToolParser,
    Glm47ToolParser,
    QwenXmlToolParser,
)

# By vLLM's names for them.
TOOL_FORMATS: dict[str, ToolFormat] = {
    "hermes": HermesToolParser,
    "qwen3_xml": QwenXmlToolParser,
    "qwen3_coder": QwenXmlToolParser,
    "llama3_json": Llama3ToolParser,
    "mistral": MistralToolParser,
    "granite": GraniteToolParser,
    "deepseek_v3": DeepSeekV3ToolParser,
    "deepseek_v31": DeepSeekV31ToolParser,
    "deepseek_v32": DeepSeekV32ToolParser,
    "glm45": Glm45ToolParser,
    "glm47": Glm47ToolParser,
    "pythonic": PythonicToolParser,
}

# What a chat template that writes each format contains, the most particular first.
_SIGNS = (
    ("deepseek_v32", (*DeepSeekV32ToolParser.markers, "function_calls>")),
    ("glm47", ("</arg_key><arg_value>",)),
    ("glm45", ("<arg_key>",)),
    ("qwen3_xml", ("<function=", "<parameter=")),
    ("deepseek_v3", (DeepSeekV3ToolParser.opener, "```json")),
    ("deepseek_v31", (DeepSeekV3ToolParser.opener,)),
    ("mistral", (MistralToolParser.opener,)),
    ("granite", (GraniteToolParser.opener, "<|start_of_role|>")),
    ("hermes", (HermesToolParser.opener,)),
    ("pythonic", ("[func_name1(",)),
    ("llama3_json", ("<|start_header_id|>", "ipython")),
)


def detect_tool_format(template: str) -> ToolFormat | None:
    names = (name for name, signs in _SIGNS if all(sign in template for sign in signs))
    return TOOL_FORMATS.get(next(names, ""))
