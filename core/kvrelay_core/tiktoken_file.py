"""Reads Kimi's tiktoken.model as a tokenizer.json would describe it, so that its own code need not run."""

import base64
import json
from pathlib import Path
from typing import Any

TIKTOKEN_FILE = "tiktoken.model"

# The file holds only the ranks. These three facts are in the code that it is published with.
_KIMI_CLASS = "tokenization_kimi.TikTokenTokenizer"
_NUM_RESERVED_TOKENS = 256
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORD = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}%s{_LOWER}%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_PATTERN = (
    rf"[\p{{Han}}]+|{_WORD % ('*', '+')}|{_WORD % ('+', '*')}|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable Latin-1 as itself, and the other bytes from U+0100 up."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


def has_only_tiktoken(folder: Path) -> bool:
    return (folder / TIKTOKEN_FILE).exists() and not (folder / "tokenizer.json").exists()


def read_tiktoken(folder: Path) -> dict[str, Any]:
    """The contents of an equivalent tokenizer.json. Raises OSError or ValueError."""
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    if _KIMI_CLASS not in json.dumps(settings.get("auto_map")):
        raise ValueError(f"{TIKTOKEN_FILE} does not say how text is split, and this one is not Kimi's")
    characters = {byte: character for character, byte in byte_level_alphabet().items()}
    lines = (line.split() for line in (folder / TIKTOKEN_FILE).read_bytes().splitlines() if line)
    ranks = {
        base64.b64decode(token).decode("latin-1").translate(characters): int(rank) for token, rank in lines
    }
    # tiktoken joins whichever two neighbours make the token of the lowest rank, so every split is a merge.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    named = settings.get("added_tokens_decoder", {})
    flags = {"special": True} | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": token_id, "content": f"<|reserved_token_{token_id}|>"} | flags | named.get(str(token_id), {})
        for token_id in range(len(ranks), len(ranks) + _NUM_RESERVED_TOKENS)
    ]
    split = {"type": "Split", "pattern": {"Regex": _KIMI_PATTERN}, "behavior": "Isolated", "invert": False}
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "added_tokens": added,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, as_bytes]},
        "decoder": as_bytes,
        "model": {"type": "BPE", "vocab": ranks, "merges": merges, "ignore_merges": True},
    }
