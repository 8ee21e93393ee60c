"""DeepSeek-V4 checkpoints in their published form, and what their multi-token prediction layer computes.

transformers leaves that layer out, so it follows the inference code that is published with the weights.
"""

import json
import re
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

UNQUANTISED = "compressor|weights_proj"  # beside the routers, the embedding and the head
_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
_PUBLISHED_NAMES = {
    r"^model\.": "",
    r"^embed_tokens\.": "embed.",
    r"^hc_head\.hc_": "hc_head_",
    r"\.attn\.norm\.": ".attn.kv_norm.",
    r"\.weight_scale_inv$": ".scale",
}


def as_published(source: Path, folder: Path) -> Path:
    """A copy of what save_pretrained wrote, with the published spellings and a random MTP layer."""
    config, tensors = json.loads((source / "config.json").read_text()), _read(source)
    for pattern, published in _PUBLISHED_NAMES.items():
        tensors = {re.sub(pattern, published, name): tensor for name, tensor in tensors.items()}
    random, last = torch.Generator().manual_seed(0), f"layers.{config['num_hidden_layers'] - 1}."

    def rotated(tensor):
        values = tensor.flatten().view(torch.uint8) if tensor.itemsize == 1 else tensor.flatten()
        return values.roll(len(values) // 3 + 1).view(tensor.dtype).view(tensor.shape)

    for name, tensor in list(tensors.items()):
        if name.startswith((last, "hc_head_")) and not re.search("compressor|indexer", name):
            tensors[f"mtp.0.{name.removeprefix(last)}"] = rotated(tensor)
    norm, size = tensors["norm.weight"], config["hidden_size"]
    for name in ("enorm", "hnorm", "norm"):
        tensors[f"mtp.0.{name}.weight"] = rotated(norm)
    for name in ("e_proj", "h_proj"):
        tensors[f"mtp.0.{name}.weight"] = (torch.randn(size, size, generator=random) / size**0.5).to(
            norm.dtype
        )

    rope = config.pop("rope_parameters")["compress"]
    del config["partial_rotary_factor"]
    config["rope_scaling"] = {"type": "yarn"} | {
        name: rope[name] for name in ("factor", "original_max_position_embeddings")
    }
    config["compress_ratios"] = [*map(_RATIOS.get, config.pop("layer_types")), 0]
    config["num_hash_layers"] = config.pop("mlp_layer_types").count("hash_moe")
    if (ratio := config.pop("compress_rates")["heavily_compressed_attention"]) != 128:
        config["compress_rate_hca"] = ratio
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class PublishedMtp:
    """Over whole sequences, with transformers' decoder layer and head."""

    def __init__(self, folder: Path):
        tensors, config = _read(folder), json.loads((folder / "config.json").read_text())
        self._own = {name[6:]: held.float() for name, held in tensors.items() if name.startswith("mtp.0.")}
        self._eps = config["rms_norm_eps"]
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32").eval()
        block = {name: tensors[name] for name in ("embed.weight", "head.weight")}
        for name, tensor in self._own.items():
            if name.startswith(("attn", "ffn", "hc_attn", "hc_ffn")):
                block[f"layers.0.{name}"] = tensor
            elif name.startswith(("hc_head", "norm")):
                block[name] = tensor
        config |= {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}
        with tempfile.TemporaryDirectory() as alone:
            save_file(block, f"{alone}/model.safetensors", {"format": "pt"})
            Path(alone, "config.json").write_text(json.dumps(config))
            self._block, report = AutoModelForCausalLM.from_pretrained(
                alone, dtype="float32", output_loading_info=True
            )
        assert not report["missing_keys"]

    @torch.inference_mode()
    def logits(self, token_ids, num_drafts, drafts):
        """[num_drafts, vocab_size] for the tokens after `token_ids`, given `drafts`."""
        logits, (_, streams) = [], _run(self._model, torch.tensor([token_ids[:-1]]))
        for depth in range(num_drafts):
            following = torch.tensor([[*token_ids[1:], *drafts[:depth]]])
            embedded = self._project(self._model.get_input_embeddings()(following), "e")
            own, predicted = _run(self._block, following, embedded[:, :, None] + self._project(streams, "h"))
            logits.append(own[0, -1])
            streams = torch.cat([streams, predicted[:, -1:]], dim=1)
        return torch.stack(logits)

    def _project(self, values, kind):
        normed = values / (values.square().mean(-1, keepdim=True) + self._eps).sqrt()
        return (normed * self._own[f"{kind}norm.weight"]) @ self._own[f"{kind}_proj.weight"].T


def _run(model, token_ids, streams=None):
    """The logits, and the streams that the last layer leaves. `streams` stand in for the embedding."""
    left, trunk = [], model.model
    with (
        trunk.layers[0].register_forward_pre_hook(lambda *_: None if streams is None else (streams,)),
        trunk.hc_head.register_forward_pre_hook(lambda _, inputs: left.extend(inputs)),
    ):
        return model(token_ids, use_cache=False).logits, left[0]


def _read(folder):
    return {name: held for file in folder.glob("*.safetensors") for name, held in load_file(file).items()}


def published_tensors(config):
    """The type and shape of each tensor in a published checkpoint."""
    size, rank, head_dim = config["hidden_size"], config["q_lora_rank"], config["head_dim"]
    heads, groups, inner = config["num_attention_heads"], config["o_groups"], config["moe_intermediate_size"]
    num_experts, streams, stored = config["n_routed_experts"], config["hc_mult"], {}

    def plain(name, *shape):
        stored[f"{name}.weight"] = "BF16", shape

    def fp8(name, rows, columns):
        stored[f"{name}.weight"] = "F8_E4M3", (rows, columns)
        stored[f"{name}.scale"] = "F8_E8M0", (rows // 128, columns // 128)

    def fp4(name, rows, columns):
        stored[f"{name}.weight"] = "I8", (rows, columns // 2)
        stored[f"{name}.scale"] = "F8_E8M0", (rows, columns // 32)

    def gates(name, count, kinds):
        shapes = {"fn": (count, streams * size), "base": (count,), "scale": (kinds,)}
        stored.update({f"{name}_{kind}": ("F32", shape) for kind, shape in shapes.items()})

    def compressor(name, ratio, entry_size):
        width = entry_size * (2 if ratio == 4 else 1)
        stored[f"{name}.ape"] = "F32", (ratio, width)
        plain(f"{name}.wkv", width, size)
        plain(f"{name}.wgate", width, size)
        plain(f"{name}.norm", entry_size)

    def mlp(name, form):
        for part, shape in {"w1": (inner, size), "w3": (inner, size), "w2": (size, inner)}.items():
            form(f"{name}.{part}", *shape)

    def layer(name, ratio, is_hashed):
        for sublayer in ("attn", "ffn"):
            gates(f"{name}.hc_{sublayer}", streams * (2 + streams), 3)
            plain(f"{name}.{sublayer}_norm", size)
        stored[f"{name}.attn.attn_sink"] = "F32", (heads,)
        plain(f"{name}.attn.q_norm", rank)
        plain(f"{name}.attn.kv_norm", head_dim)
        fp8(f"{name}.attn.wq_a", rank, size)
        fp8(f"{name}.attn.wq_b", heads * head_dim, rank)
        fp8(f"{name}.attn.wkv", head_dim, size)
        fp8(f"{name}.attn.wo_a", groups * config["o_lora_rank"], heads * head_dim // groups)
        fp8(f"{name}.attn.wo_b", size, groups * config["o_lora_rank"])
        if ratio:
            compressor(f"{name}.attn.compressor", ratio, head_dim)
        if ratio == 4:
            compressor(f"{name}.attn.indexer.compressor", ratio, config["index_head_dim"])
            plain(f"{name}.attn.indexer.weights_proj", config["index_n_heads"], size)
            fp8(f"{name}.attn.indexer.wq_b", config["index_n_heads"] * config["index_head_dim"], rank)
        plain(f"{name}.ffn.gate", num_experts, size)
        if is_hashed:
            stored[f"{name}.ffn.gate.tid2eid"] = "I64", (config["vocab_size"], config["num_experts_per_tok"])
        else:
            stored[f"{name}.ffn.gate.bias"] = "F32", (num_experts,)
        mlp(f"{name}.ffn.shared_experts", fp8)
        for expert in range(num_experts):
            mlp(f"{name}.ffn.experts.{expert}", fp4)

    for index in range(config["num_hidden_layers"]):
        layer(f"layers.{index}", config["compress_ratios"][index], index < config["num_hash_layers"])
    layer("mtp.0", 0, is_hashed=False)
    for name in ("embed", "head", "mtp.0.emb.tok_emb", "mtp.0.head"):
        plain(name, config["vocab_size"], size)
    for name in ("norm", "mtp.0.norm", "mtp.0.enorm", "mtp.0.hnorm"):
        plain(name, size)
    for name in ("mtp.0.e_proj", "mtp.0.h_proj"):
        fp8(name, size, size)
    for name in ("hc_head", "mtp.0.hc_head"):
        gates(name, streams, 1)
    return stored
