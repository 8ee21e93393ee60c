import dataclasses
import json
import os
import random

import pytest
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

from kvrelay_router.encoder import TextEncoder
from kvrelay_router.tokenizer import Tokenizer
from testing.checkpoints import BOS_ID, CHAT_TEMPLATE, EOS_ID, build_tokenizer
from tests.router.harness import CHAT, Router, write_model_folder

PIECES = [
    "the",
    "quick",
    "a",
    "I'll",
    "365",
    " ",
    " ",
    " ",
    "  ",
    "\n",
    ".",
    "Köln",
    "你好",
    "🙂",
    "<|im_end|>",
]


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))


def long_text(seed):
    rng = random.Random(seed)
    return "".join(rng.choices(PIECES, k=rng.randint(2500, 9000)))


@pytest.mark.parametrize("by_pattern", [False, True])
@pytest.mark.parametrize("add_special_tokens", [False, True])
def test_a_long_text_gets_the_ids_that_transformers_gives(tmp_path, by_pattern, add_special_tokens):
    reference = build_tokenizer(adds_bos=True)
    if by_pattern:
        words = pre_tokenizers.Split(Regex(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|\s+(?!\S)|\s+"), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        reference.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    reference.save_pretrained(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    for text in map(long_text, range(20)):
        assert len(text) > 5000
        expected = reference.encode(text, add_special_tokens=add_special_tokens)
        assert tokenizer.encode(text, add_special_tokens=add_special_tokens) == expected


class Recording:
    """A backend that counts the characters that it is given."""

    def __init__(self, backend):
        self.backend, self.lengths = backend, []

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def encode_batch_fast(self, texts, **options):
        self.lengths += map(len, texts)
        return self.backend.encode_batch_fast(texts, **options)


def backend_of(kind):
    backend = build_tokenizer().backend_tokenizer
    if kind == "spanning":
        backend.add_tokens(["the quick", "a<|im_end|>a"])
    elif kind == "marking":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    elif kind == "stripping":
        backend.normalizer = normalizers.Strip()
    elif kind == "swallowing":
        backend.add_special_tokens([AddedToken("<|im_end|>", lstrip=True, rstrip=True, single_word=True)])
    return backend


@pytest.mark.parametrize("kind", ["plain", "spanning", "marking", "stripping", "swallowing"])
def test_a_conversation_that_grows_or_is_edited_gets_the_ids_of_the_whole_text(kind):
    backend = backend_of(kind)
    encoder, text, rng = TextEncoder(backend), "", random.Random(0)
    for turn in range(12):
        text = text[: len(text) - rng.choice([0, 0, 30, 5000])] + long_text(turn)[:7000]
        assert encoder.encode(text, "") == backend.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("kind", ["plain", "marking"])
def test_a_next_turn_tokenises_only_its_new_end_and_only_within_its_scope(kind):
    backend = Recording(backend_of(kind))
    encoder, history = TextEncoder(backend), "".join(map(long_text, range(8)))

    def tokenised(text, scope):
        backend.lengths.clear()
        encoder.encode(text, scope)
        return sum(backend.lengths)

    assert tokenised(history, "ours") > len(history) > 80_000
    assert tokenised(history + "the quick " * 100, "ours") < 6000
    for scope in ("theirs", None, None):
        assert tokenised(history, scope) > len(history)
    assert tokenised("X" + history[1:], "ours") > len(history)  # or a guess could find a text inside another


@pytest.mark.parametrize("kind", ["comments", "quotes", "long token", "stripped"])
def test_what_reaches_further_than_the_check_around_a_cut_is_not_cut(kind):
    backend, words = backend_of("plain"), "the quick " * 900
    if kind == "comments":
        backend.normalizer, text = normalizers.Replace(Regex("#[^#]*#"), ""), f"#{words}#"
    elif kind == "quotes":
        split = pre_tokenizers.Split(Regex(r'"[^"]*"|.'), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer, text = pre_tokenizers.Sequence([split, as_bytes]), f'"{words}"'
    elif kind == "long token":
        backend.add_special_tokens([token := "=" * 60 + "<|im_end|>"])
        text = token * 200
    else:
        backend.normalizer, text = normalizers.Strip(), ("." + " " * 60 + "<tag>") * 200
        backend.add_tokens([AddedToken("<tag>", normalized=True)])
    assert TextEncoder(backend).encode(text, "") == backend.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("caches_prefixes", [False, True])
def test_tokenising_is_cached_only_if_the_workers_cache_prefixes(tmp_path, monkeypatch, caches_prefixes):
    scopes, encode = [], TextEncoder.encode

    def noting(encoder, text, scope):
        scopes.append(scope)
        return encode(encoder, text, scope)

    with Router(write_model_folder(tmp_path)) as router:
        monkeypatch.setattr(TextEncoder, "encode", noting)
        known = router.fleet.known_limits
        router.fleet.known_limits = dataclasses.replace(known, caches_prefixes=caches_prefixes)
        router.post("/v1/completions", prompt="Hi", cache_salt="ours")
        router.post("/v1/chat/completions", messages=CHAT, cache_salt="ours")
    assert [scope for scope in scopes if scope is not None] == ["ours"] * 2 * caches_prefixes


@pytest.mark.parametrize("adds_bos", [False, True])
def test_a_prompt_begins_with_one_bos_whichever_file_asks_for_it(tmp_path, adds_bos):
    settings = write_model_folder(tmp_path, adds_bos=adds_bos) / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"add_bos_token": True}))
    with Router(tmp_path) as router:
        router.fleet.known_limits = dataclasses.replace(
            router.fleet.known_limits, max_model_len=10**5, capacity_tokens=10**5
        )
        router.post("/v1/completions", prompt=["Hi", "<s>Hi", long_text(0)])
        router.post("/v1/chat/completions", messages=CHAT)
        router.post("/v1/chat/completions", messages=CHAT, add_special_tokens=True)
        router.post("/v1/responses", input="<s>Hi")
        prompts = [list(request.prompt_ids) for request in router.fleet.requests]
        for body in ({"prompt": "Hi"}, {"messages": CHAT, "add_special_tokens": True}):
            prompts.append(router.post("/tokenize", **body)["tokens"])
        assert BOS_ID not in router.post("/tokenize", prompt="Hi", add_special_tokens=False)["tokens"]
    assert [(prompt[0], prompt.count(BOS_ID)) for prompt in prompts] == [(BOS_ID, 1)] * 8


def test_no_bos_is_added_where_neither_file_asks_for_it(tmp_path):
    assert BOS_ID not in Tokenizer(write_model_folder(tmp_path)).encode("Hi", add_special_tokens=True)


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_a_byte_level_tokenizer_that_calls_itself_llamas_keeps_its_spaces(tmp_path, model_type):
    """As DeepSeek-R1-Distill-Llama-8B's does."""
    reference, text = build_tokenizer(adds_bos=True), "The quick fox, 你好"
    reference.save_pretrained(tmp_path)
    settings = tmp_path / "tokenizer_config.json"
    settings.write_text(
        json.dumps(json.loads(settings.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"})
    )
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode(text, add_special_tokens=True) == reference.encode(text)
    assert b"".join(map(tokenizer.vocabulary.token_bytes, reference.encode(text)[1:])).decode() == text
    assert (tokenizer.end_token_id, tokenizer.chat_template(with_tools=False)) == (EOS_ID, CHAT_TEMPLATE)


def test_qwen3_5_keeps_combining_marks_in_their_words_though_it_names_qwen2s_class(tmp_path):
    from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX, Qwen3_5Tokenizer

    text = "नमस्ते ที่นี่"
    reference = Qwen3_5Tokenizer().train_new_from_iterator([text], vocab_size=400, show_progress=False)
    reference.save_pretrained(tmp_path)
    settings = tmp_path / "tokenizer_config.json"
    published = {"tokenizer_class": "Qwen2Tokenizer", "pretokenize_regex": PRETOKENIZE_REGEX}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | published))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5"}))
    assert len(reference.encode(text)) == 2
    assert Tokenizer(tmp_path).encode(text, add_special_tokens=True) == reference.encode(text)
