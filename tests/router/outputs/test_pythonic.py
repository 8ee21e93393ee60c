import json
import random

import pytest

from kvrelay_router.outputs.tool_parsers import TOOL_FORMATS, detect_tool_format
from tests.router.outputs.calls import Format, read, split

PYTHONIC = Format("pythonic", "", ())
TRICKY = {"text": "a'b\"c\\d), now(\n☃", "line": -3, "more": {"k": [1.5, None, True, {"x": "]"}]}}


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (
            TOOL_FORMATS["pythonic"].write_calls([("save", json.dumps(TRICKY)), ("now", "{}")]),
            [("save", TRICKY), ("now", {})],
        ),
        (" [ save( line = 1, ),\n now() ]", [("save", {"line": 1}), ("now", {})]),
        (
            '<|python_start|>[save(more={"a": true, "b": (null,)})]<|python_end|>',
            [("save", {"more": {"a": True, "b": [None]}})],
        ),
        ('[save(text="""x"\ny""", path=\'\\d\n\')]', [("save", {"text": 'x"\ny', "path": "\\d\n"})]),
        ('[save(**{"line": 1})]', [("save", {"line": 1})]),
    ],
)
def test_calls_are_read_wherever_the_text_is_split(text, calls):
    rng = random.Random(0)
    for parts in ([text], list(text), *(split(text, rng) for _ in range(5))):
        assert read(PYTHONIC, parts, streams=True)[:3] == ("", calls, True)


@pytest.mark.parametrize(
    "text",
    [
        "[1, 2]",
        "Use [now()] here.",
        "[other(a=1)]",
        "[save('positional')]",
        "[save(line=1, line=2)]",
        "[save(line=print(1))]",
        "[save(line=1e999)]",
        "[save(more={1})]",
        "[save(text='unended",
        "[save(more=" + "[" * 5000 + "]" * 5000 + ")]",
    ],
    ids=lambda text: text[:24],
)
def test_anything_else_stays_text(text):
    assert read(PYTHONIC, [text])[:3] == read(PYTHONIC, list(text))[:3] == (text, [], False)


def test_a_template_that_asks_for_the_format_is_recognised():
    template = "<|start_header_id|>ipython Respond in the format [func_name1(params_name1=params_value1)]"
    assert detect_tool_format(template) is TOOL_FORMATS["pythonic"]
