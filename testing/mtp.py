"""Multi-token prediction layers for the tiny checkpoints, and what the DeepSeek-V3 report says they compute.

    folder = add_mtp(checkpoint("glm_moe_dsa"), tmp_path / "mtp")

It works for the DeepSeek, GLM and Qwen hybrid families, and for a Nemotron that ends in attention and
experts. To quantise one, add the layer first.
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

_OUTPUTS = ("o_proj", "out_proj", "down_proj")  # what a sublayer adds to the residual goes through these


def add_mtp(source: Path, folder: Path, *, weight_of_layers: float | None = 0.012) -> Path:
    """A copy of the checkpoint with an MTP layer, named as in the published models of its family.

    The layer's weights are random, and so would be its drafts. So unless `weight_of_layers` is None, it and
    the model both mostly look at the last token, and their sublayers' outputs are scaled by that much. They
    then agree about two times in three, and which times depends on all of their KV.
    """
    names, tensors, random = _Names(source), _read(source), torch.Generator().manual_seed(0)

    def rotated(tensor):
        return (
            tensor.flatten().roll(int(torch.randint(tensor.numel(), (), generator=random))).view(tensor.shape)
        )

    for source_layer, layer in zip(names.last_layers, names.layers, strict=True):
        for name, tensor in list(tensors.items()):
            if name.startswith(source_layer):
                tensors[layer + name.removeprefix(source_layer)] = rotated(tensor)
    norm, embedding = tensors[names.norm], tensors[names.embedding]
    for name in (names.embedding_norm, names.hidden_norm, names.final_norm):
        tensors[name] = rotated(norm)
    size, scale = len(norm), float(embedding.float().std())
    projection = torch.randn(size, 2 * size, generator=random) / (2 * size) ** 0.5

    if weight_of_layers is not None:
        for name in tensors:
            if any(output in name.split(".") for output in _OUTPUTS):
                tensors[name] = tensors[name] * weight_of_layers
        projection *= weight_of_layers
        projection[:, :size] += torch.diag(scale / (tensors[names.embedding_norm] + names.norm_offset))
        tensors[names.final_norm] = norm.clone()
    tensors[names.projection] = projection.to(norm.dtype)
    if names.config["model_type"].startswith(("deepseek", "glm4")):  # these store the shared matrices again
        tensors[f"{names.layers[0]}embed_tokens.weight"] = embedding.clone()
        tensors[f"{names.layers[0]}shared_head.head.weight"] = tensors["lm_head.weight"].clone()

    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


class PaperMtp:
    """Equations 21 to 23 of the report, over whole sequences, with transformers' layer as the block TRM.

    Where the published weights differ from the report, it follows them: the embedding is the first half of
    the projection's input, and a representation is taken after its final norm.
    """

    def __init__(self, folder: Path, device: str = "cpu"):
        self._names = names = _Names(folder)
        self._tensors = tensors = _read(folder)
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32").to(device).eval()
        block = {name: tensors[name] for name in (names.embedding, "lm_head.weight")}
        block[names.norm] = tensors[names.final_norm].clone()
        for index, layer in enumerate(names.layers):
            for name, tensor in tensors.items():
                if name.startswith(layer):
                    block[f"{names.trunk}.layers.{index}.{name.removeprefix(layer)}"] = tensor
        with tempfile.TemporaryDirectory() as alone:
            save_file(block, f"{alone}/model.safetensors", {"format": "pt"})
            Path(alone, "config.json").write_text(json.dumps(names.config_of_last_layers()))
            self._block, report = AutoModelForCausalLM.from_pretrained(
                alone, dtype="float32", output_loading_info=True
            )
        assert not report["missing_keys"]
        self._block.to(device).eval()

    @torch.inference_mode()
    def logits(self, token_ids, num_drafts, drafts=None):
        """[num_drafts, vocab_size] for the tokens after `token_ids`, given `drafts` or the likeliest ones."""
        following, logits = list(token_ids[1:]), []
        hidden = self.model.model(self._ids(token_ids[:-1]), use_cache=False).last_hidden_state
        for depth in range(num_drafts):
            embedded = self.model.get_input_embeddings()(self._ids(following))
            names = self._names
            joined = [self._norm(embedded, names.embedding_norm), self._norm(hidden, names.hidden_norm)]
            combined = torch.cat(joined, dim=-1) @ self._weight(names.projection).T
            predicted = self._block.model(inputs_embeds=combined, use_cache=False).last_hidden_state[:, -1:]
            logits.append(self.model.lm_head(predicted)[0, 0].cpu())
            following.append(int(logits[-1].argmax()) if drafts is None else drafts[depth])
            hidden = torch.cat([hidden, predicted], dim=1)
        return torch.stack(logits)

    def num_accepted(self, token_ids, length, num_drafts):
        """How many of the greedy drafts after the first `length` tokens are the tokens that follow."""
        drafts = self.logits(token_ids[:length], num_drafts).argmax(-1).tolist()
        right = [draft == true for draft, true in zip(drafts, token_ids[length:], strict=False)]
        return [*right, False].index(False)

    def _ids(self, token_ids):
        return torch.tensor([token_ids], device=self.model.device)

    def _weight(self, name):
        return self._tensors[name].to(self.model.device, torch.float32)

    def _norm(self, values, name):
        mean_square = values.square().mean(-1, keepdim=True) + self._names.norm_eps
        return values / mean_square.sqrt() * (self._weight(name) + self._names.norm_offset)


class _Names:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.text = self.config.get("text_config", self.config)
        self.norm_eps = self.text.get("rms_norm_eps") or self.text["layer_norm_epsilon"]
        self.trunk = "model.language_model" if "text_config" in self.config else "model"
        self.norm_offset, norm, embedding = 0, "norm", "embed_tokens"
        num_layers = self.text.get("num_hidden_layers") or len(self.text["layers_block_type"])
        if self.config["model_type"].startswith("qwen"):
            self.layers, self.norm_offset = ["mtp.layers.0."], 1
            modules = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"]
        elif self.config["model_type"] == "nemotron_h":
            self.layers = ["mtp.layers.0.", "mtp.layers.1."]
            self.trunk, norm, embedding = "backbone", "norm_f", "embeddings"
            modules = [
                f"mtp.layers.{name}" for name in ("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm")
            ]
        else:
            self.layers = [f"model.layers.{num_layers}."]
            modules = [self.layers[0] + name for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
        self.last_layers = [
            f"{self.trunk}.layers.{index}." for index in range(num_layers)[-len(self.layers) :]
        ]
        self.norm, self.embedding = f"{self.trunk}.{norm}.weight", f"{self.trunk}.{embedding}.weight"
        weights = [f"{module}.weight" for module in modules]
        self.embedding_norm, self.hidden_norm, self.projection, self.final_norm = weights

    def config_of_last_layers(self):
        count = len(self.layers)
        text = self.text | {"num_hidden_layers": count, "first_k_dense_replace": 0}
        by_layer = (name for name in text if name.endswith(("_types", "block_type")))
        text |= {name: text[name][-count:] for name in by_layer if text[name]}
        return self.config | {"text_config": text} if "text_config" in self.config else text


def _read(folder):
    return {
        name: tensor
        for file in sorted(folder.glob("*.safetensors"))
        for name, tensor in load_file(file).items()
    }
