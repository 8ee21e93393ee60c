import json

import pytest

from kvrelay_cli.hub.resolve import resolve_head
from kvrelay_cli.options.settings import read_settings
from kvrelay_core.config import AUTO_SPECULATION, Speculation
from kvrelay_core.errors import StartupError


def settings(**flags):
    return read_settings("serve", {name.replace("_", "-"): text for name, text in flags.items()}, {})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Auto", AUTO_SPECULATION),
        ("off", None),
        ("SUFFIX:7", Speculation("suffix", 7)),
        ("eagle3:/Heads/a:b:2", Speculation("eagle3", 2, head="/Heads/a:b")),
    ],
)
def test_speculate_takes_each_form(text, expected):
    assert settings(speculate=text).get("speculate") == expected


@pytest.mark.parametrize("text", ["eagle3:3", "mtp:folder:3", "suffix", "suffix:8", "on"])
def test_other_forms_are_refused(text):
    with pytest.raises(StartupError, match="eagle3:MODEL:3"):
        settings(speculate=text)


@pytest.mark.parametrize(
    ("config", "text"),
    [
        ({"method": "suffix"}, "auto"),
        ({"method": "suffix", "num_speculative_tokens": 32}, "suffix:7"),
        ({"method": "suffix", "suffix_decoding_max_cached_requests": 0}, "ngram:7"),
        ({"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4}, "ngram:5"),
        ({"method": "qwen3_next_mtp", "num_speculative_tokens": 2}, "mtp:2"),
        (
            {"model": "org/EAGLE3-head", "num_speculative_tokens": 3, "draft_tensor_parallel_size": 1},
            "eagle3:org/EAGLE3-head:3",
        ),
    ],
)
def test_vllms_config_is_translated(config, text):
    assert settings(speculative_config=json.dumps(config)).texts == {"speculate": text}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_speculative_tokens": 3}, 'or a "method"'),
        ({"method": "eagle3", "num_speculative_tokens": 3}, 'with a "model"'),
        ({"method": "mtp"}, "num_speculative_tokens"),
    ],
)
def test_what_vllms_config_asks_in_vain_is_named(config, message):
    with pytest.raises(StartupError, match=message):
        settings(speculative_config=json.dumps(config))


@pytest.mark.parametrize("config", [{"method": "eagle", "model": "org/head"}, {"model": "Qwen/Qwen3-0.6B"}])
def test_a_method_that_is_lacking_changes_no_answer_and_so_gets_a_note(config):
    given = settings(speculative_config=json.dumps(config | {"num_speculative_tokens": 3}))
    assert given.texts == {}
    assert given.notes[0].startswith("--speculative-config has no effect")


def test_a_head_is_resolved_to_its_folder(tmp_path):
    (tmp_path / "latest").symlink_to(tmp_path)
    given = settings(speculate=f"eagle3:{tmp_path}/latest:3")
    with pytest.raises(StartupError, match="neither a folder with a config"):
        resolve_head(given)
    (tmp_path / "config.json").write_text("{}")
    assert resolve_head(given).get("speculate").head == str(tmp_path)
