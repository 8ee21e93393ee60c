"""The traps in families' tokenizer and config files, in tiny ones laid out as the published are."""

import base64
import json
import random

import pytest
import tiktoken
from tokenizers import AddedToken
from transformers import GemmaTokenizer

from kvrelay_core.config import ModelSource, RouterConfig
from kvrelay_core.errors import StartupError
from kvrelay_router.outputs.detokenizer import Detokenizer
from kvrelay_router.served_model import load_served_model
from kvrelay_router.structured_output.builder import choice_expression
from testing.checkpoints import CHAT_TEMPLATE
from testing.grammars import LocalMatchers
from tests.router.harness import write_model_folder

PIECES = [
    "the",
    "The",
    "THE",
    "'ll",
    "'S",
    "12345",
    " ",
    "  ",
    "\n",
    "\r\n",
    "...",
    "Köln",
    "你好",
    "のは",
    "🙂",
]
KIMI_PATTERN = "|".join([
    r"[\p{Han}]+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+",
])  # fmt: skip


def load(folder):
    return load_served_model(RouterConfig(ModelSource("m", folder, ""), "m", ()))


def write_json(folder, **files):
    for name, fields in files.items():
        (folder / f"{name}.json").write_text(json.dumps(fields))


def only_answer(folder, model, text):
    """What a worker writes under a grammar that allows one text."""
    grammar = {"grammars": [{"lark_grammar": f"start: {choice_expression([text])}"}]}
    matcher, token_ids = LocalMatchers(folder, model.vocab_size).start(json.dumps(grammar)), []
    while (token_id := matcher.allowed()[-1]) not in model.end_token_ids:
        token_ids.append(token_id)
        matcher.advance(token_id)
        assert matcher.error is None
    return detokenised(model, token_ids)


def detokenised(model, token_ids):
    return "".join(map(Detokenizer(model.tokenizer.vocabulary.spellings()).push, token_ids))


@pytest.fixture
def kimi(tmp_path):
    """The reference. Its tokens run across the places where the pattern splits, so a wrong split shows."""
    rng = random.Random(0)
    corpus = "".join(rng.choices(PIECES, k=300)).encode()
    longer = [corpus[start : start + size] for size in range(2, 7) for start in range(len(corpus) - size)]
    ranks = {
        token: rank for rank, token in enumerate(dict.fromkeys([*(bytes([b]) for b in range(256)), *longer]))
    }
    lines = (base64.b64encode(token) + b" %d\n" % rank for token, rank in ranks.items())
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit('This must never run.')")
    (tmp_path / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    offsets = {"[BOS]": 0, "[EOS]": 1, "<|im_end|>": 2, "<think>": 22, "[PAD]": 255}
    added = {text: len(ranks) + offset for text, offset in offsets.items()}
    write_json(
        tmp_path,
        config={"model_type": "kimi_k25", "text_config": {"vocab_size": len(ranks) + 256}},
        generation_config={"eos_token_id": added["<|im_end|>"]},
        tokenizer_config={
            "tokenizer_class": "TikTokenTokenizer",
            "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
            "added_tokens_decoder": {i: {"content": t, "special": t != "<think>"} for t, i in added.items()},
            "bos_token": "[BOS]",
            "eos_token": "[EOS]",
        },
    )
    return tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=added)


def test_kimis_tiktoken_file_gives_tiktokens_ids_to_the_router_and_the_worker(kimi, tmp_path):
    model, rng = load(tmp_path), random.Random(1)
    for size in [8] * 200 + [4000]:
        text = "".join(rng.choices([*PIECES, "<think>", "[PAD]"], k=size))
        token_ids = model.tokenizer.encode(text, add_special_tokens=True)
        assert token_ids == kimi.encode(text, allowed_special="all"), text
        assert detokenised(model, token_ids) == text
    assert model.end_token_ids == set(kimi.encode("[EOS]<|im_end|>", allowed_special="all"))
    assert kimi.encode_single_token("<think>") not in model.tokenizer.vocabulary.special_ids
    assert model.tokenizer.chat_template(with_tools=False) == CHAT_TEMPLATE
    assert only_answer(tmp_path, model, "The 你好 12345") == "The 你好 12345"


def test_another_familys_tiktoken_file_is_refused(kimi, tmp_path):
    write_json(tmp_path, tokenizer_config={"auto_map": {"AutoTokenizer": ["tokenization_x.X", None]}})
    with pytest.raises(StartupError, match="not Kimi's"):
        load(tmp_path)


@pytest.fixture
def gemma(tmp_path):
    """Runs of spaces and HTML's tags are added tokens. The config leaves out whatever has its default."""
    added = ["▁▁", "▁▁▁▁", "\n\n", "<b>"]
    texts = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<end_of_turn>", *added, *"▁ab<>\n", "▁a"]
    vocab = {text: index for index, text in enumerate([*texts, *(f"<0x{b:02X}>" for b in range(256))])}
    tokenizer = GemmaTokenizer(vocab=vocab, merges=[("▁", "a"), ("▁", "▁"), ("▁▁", "▁▁")], add_bos_token=True)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added])
    tokenizer.add_tokens(["<end_of_turn>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    write_json(
        tmp_path,
        config={"model_type": "gemma3", "eos_token_id": [1, 5], "text_config": {"model_type": "gemma3_text"}},
        chat_template={"chat_template": "{{ bos_token }}{{ messages[0].content }}"},
    )
    return tokenizer


def test_gemmas_files(gemma, tmp_path):
    model, text = load(tmp_path), " a\n\n    b  <b>é"
    token_ids = model.tokenizer.encode(text, add_special_tokens=True)
    assert token_ids == gemma.encode(text) == model.tokenizer.encode(f"<bos>{text}", add_special_tokens=True)
    assert gemma.convert_tokens_to_ids("▁▁▁▁") in token_ids
    assert detokenised(model, token_ids) == f"<bos>{text}"
    assert not model.tokenizer.vocabulary.drops_leading_space
    assert (model.vocab_size, model.end_token_ids) == (262208, {1, 5})
    assert model.tokenizer.chat_template(with_tools=False).startswith("{{ bos_token }}")
    assert only_answer(tmp_path, model, text) == text


def test_a_config_that_transformers_refuses_does_not_stop_its_tokenizer(tmp_path):
    config = {"model_type": "qwen3", "vocab_size": 999, "num_hidden_layers": 1, "layer_types": ["newer"]}
    write_json(write_model_folder(tmp_path), config=config)
    assert load(tmp_path).tokenizer.chat_template(with_tools=False) == CHAT_TEMPLATE
