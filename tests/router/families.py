"""Families' chat templates and tokens over the tiny vocabulary, and answers as their models write them."""

import importlib.util
import json
import re
from pathlib import Path
from typing import NamedTuple

import pytest

import kvrelay_router
from testing.checkpoints import EOS_ID, build_tokenizer

# trl has no copy of these two. They write what the published ones do, for the messages that tests give them.
KIMI_TEMPLATE = (
    "{% if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools_ts_str or tools }}<|im_end|>{% endif %}"
    "{% for m in messages %}"
    "{{ {'user': '<|im_user|>', 'assistant': '<|im_assistant|>'}.get(m.role, '<|im_system|>') }}"
    "{{ m.name or m.role }}<|im_middle|>"
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% if m.role == 'tool' %}{{ '## Return of ' ~ m.tool_call_id ~ '\n' }}{% endif %}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}<|tool_call_begin|>"
    "{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|><think>"
    "{% if thinking is false %}</think>{% endif %}{% endif %}"
)
MINIMAX_TEMPLATE = (
    "]~!b[]~b]system\n{% for t in tools or [] %}<tool>{{ t.function | tojson }}</tool>\n{% endfor %}[e~[\n"
    "{% for m in messages %}]~b]{{ 'ai' if m.role == 'assistant' else m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ '<response>' ~ m.content ~ '</response>' if m.role == 'tool' else m.content }}"
    "{% if m.tool_calls %}<minimax:tool_call>\n{% for c in m.tool_calls %}"
    '<invoke name="{{ c.function.name }}">\n{% for k, v in c.function.arguments.items() %}'
    '<parameter name="{{ k }}">{{ v if v is string else v | tojson }}</parameter>\n{% endfor %}'
    "</invoke>\n{% endfor %}</minimax:tool_call>{% endif %}[e~[\n{% endfor %}"
    "{% if add_generation_prompt %}]~b]ai\n<think>\n{% endif %}"
)


def published_template(name):
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("needs: pip install --no-deps trl")
    return (Path(trl.origin).parent / f"chat_templates/{name}.jinja").read_text()


class Family(NamedTuple):
    template: str  # its name in trl, or its text
    reserved: str  # the added tokens that a client's text must never become, with spaces between
    thought: str  # "Hm.", as it begins an answer
    call: str  # weather(city="Oslo", days=2)
    final: str = ""  # comes before an answer's text
    others: str = "<think> </think>"  # its other added tokens

    def tokenizer(self):
        tokenizer = build_tokenizer()
        tokenizer.add_tokens(self.reserved.split(), special_tokens=True)
        tokenizer.add_tokens(self.others.split())
        tokenizer.chat_template = self.template if "{" in self.template else published_template(self.template)
        return tokenizer

    def write(self, folder):
        (tokenizer := self.tokenizer()).save_pretrained(folder)
        (folder / "config.json").write_text(
            json.dumps({"vocab_size": len(tokenizer), "eos_token_id": EOS_ID})
        )
        return folder


def harmony(text):
    return re.sub(r"\[(start|channel|constrain|message|end|call|return)\]", r"<|\1|>", text)


def deepseek(text):
    return text.replace("|", "\uff5c").replace("~", "\u2581")


_GLM = {
    "reserved": "[gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|> <tool_response>",
    "others": "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
}
_GLM_CALL = (
    "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>"
)
FAMILIES = {
    "gpt_oss": Family(
        "gptoss",
        "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo", "days": 2}',
        final="<|channel|>final<|message|>",
        others="",
    ),
    "gemma4": Family(
        "gemma4_v10",
        '<|turn> <turn|> <|think|> <|channel> <channel|> <|tool> <tool|> <|"|> <|tool_call> <tool_call|> '
        "<|tool_response> <tool_response|>",
        "<|channel>thought\nHm.\n<channel|>",
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>',
        others="",
    ),
    "deepseek_v4": Family(
        Path(kvrelay_router.__file__).with_name("deepseek_v4.jinja").read_text(),
        deepseek("<|begin~of~sentence|> <|end~of~sentence|> <|User|> <|Assistant|> |DSML|"),
        "Hm.</think>\n\n",
        deepseek(
            '<|DSML|tool_calls>\n<|DSML|invoke name="weather">\n'
            '<|DSML|parameter name="city" string="true">Oslo</|DSML|parameter>\n'
            '<|DSML|parameter name="days" string="false">2</|DSML|parameter>\n'
            "</|DSML|invoke>\n</|DSML|tool_calls>"
        ),
    ),
    "kimi_k25": Family(
        KIMI_TEMPLATE,
        "<|im_system|> <|im_user|> <|im_assistant|> <|im_middle|> <|im_end|> <|tool_calls_section_begin|> "
        "<|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|> <|tool_calls_section_end|>",
        "Hm.</think>",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>"
        '{"city": "Oslo", "days": 2}<|tool_call_end|><|tool_calls_section_end|>',
    ),
    "minimax_m2": Family(
        MINIMAX_TEMPLATE,
        "]~!b[ ]~b] [e~[ <minimax:tool_call> </minimax:tool_call>",
        "Hm.\n</think>\n\n",
        '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">Oslo</parameter>\n'
        '<parameter name="days">2</parameter>\n</invoke>\n</minimax:tool_call>',
    ),
    "nemotron_3": Family(
        "nemotron_3_super",
        "<|im_start|> <|im_end|> <tool_response> </tool_response>",
        "Hm.\n</think>\n",
        "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
        others="<think> </think> <tool_call> </tool_call>",
    ),
    "glm4_5": Family("glm4moe", thought="\n<think>Hm.</think>\n", call=_GLM_CALL, **_GLM),
    "glm5_3": Family("glm5_3", thought="Hm.</think>", call=_GLM_CALL.replace("\n", ""), **_GLM),
}
