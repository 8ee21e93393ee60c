"""The tool parsers, one for each way in which models write calls."""

from kvrelay_router.outputs.tool_parsers.format import ToolFormat
from kvrelay_router.outputs.tool_parsers.gemma import Gemma4ToolParser
from kvrelay_router.outputs.tool_parsers.harmony import HarmonyToolParser
from kvrelay_router.outputs.tool_parsers.json_formats import (
    DeepSeekV3ToolParser,
    DeepSeekV31ToolParser,
    GraniteToolParser,
    HermesToolParser,
    KimiK2ToolParser,
    Llama3ToolParser,
    MistralToolParser,
    NemotronToolParser,
)
from kvrelay_router.outputs.tool_parsers.pythonic import PythonicToolParser
from kvrelay_router.outputs.tool_parsers.xml_formats import (
    DeepSeekV4ToolParser,
    DeepSeekV32ToolParser,
    DeepSeekV41ToolParser,
    Glm45ToolParser,
    Glm47ToolParser,
    MiniMaxM2ToolParser,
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
    "nemotron_json": NemotronToolParser,
    "deepseek_v3": DeepSeekV3ToolParser,
    "deepseek_v31": DeepSeekV31ToolParser,
    "deepseek_v32": DeepSeekV32ToolParser,
    "deepseek_v4": DeepSeekV4ToolParser,
    "deepseek_v41": DeepSeekV41ToolParser,
    "glm45": Glm45ToolParser,
    "glm47": Glm47ToolParser,
    "kimi_k2": KimiK2ToolParser,
    "minimax_m2": MiniMaxM2ToolParser,
    "gemma4": Gemma4ToolParser,
    "openai": HarmonyToolParser,
    "pythonic": PythonicToolParser,
}

# What a chat template that writes each format contains, the most particular first.
_SIGNS = (
    ("deepseek_v32", (*DeepSeekV32ToolParser.markers, "function_calls>")),
    ("deepseek_v4", (*DeepSeekV4ToolParser.markers, "tool_calls>")),
    ("deepseek_v41", (*DeepSeekV41ToolParser.markers, " calls>")),
    ("openai", ("<|channel|>analysis",)),
    ("gemma4", (Gemma4ToolParser.opener, Gemma4ToolParser.string_quote)),
    ("kimi_k2", (KimiK2ToolParser.opener,)),
    ("minimax_m2", (MiniMaxM2ToolParser.opener, "<parameter name=")),
    ("glm47", ("</arg_key><arg_value>",)),
    ("glm45", ("<arg_key>",)),
    ("qwen3_xml", ("<function=", "<parameter=")),
    ("deepseek_v3", (DeepSeekV3ToolParser.opener, "```json")),
    ("deepseek_v31", (DeepSeekV3ToolParser.opener,)),
    ("mistral", (MistralToolParser.opener,)),
    ("granite", (GraniteToolParser.opener, "<|start_of_role|>")),
    ("nemotron_json", (NemotronToolParser.opener,)),
    ("hermes", (HermesToolParser.opener,)),
    ("pythonic", ("[func_name1(",)),
    ("llama3_json", ("<|start_header_id|>", "ipython")),
)


def detect_tool_format(template: str) -> ToolFormat | None:
    names = (name for name, signs in _SIGNS if all(sign in template for sign in signs))
    return TOOL_FORMATS.get(next(names, ""))
