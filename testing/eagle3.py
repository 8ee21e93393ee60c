"""Random EAGLE-3 heads in the `speculators` format, and what they compute in transformers' layers.

head = write_head(checkpoint("llama", num_hidden_layers=8), tmp_path)
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM


def write_head(model: Path, folder: Path, *, layer=None, seed=0, own_embedding=False, **settings) -> Path:
    """`settings` override the head's config, and `layer` that of its layers. It knows most of the tokens."""
    target = AutoModelForCausalLM.from_pretrained(model)
    size, vocab_size, scale = (
        getattr(target.config, name) for name in ("hidden_size", "vocab_size", "initializer_range")
    )
    shape = {"hidden_size": size, "vocab_size": vocab_size, "intermediate_size": 2 * size, "head_dim": 32}
    shape |= {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    config = {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"architectures": target.config.architectures, "name_or_path": str(model)},
        },
        "transformer_layer_config": shape | {"rope_theta": 500.0} | (layer or {}),
        "draft_vocab_size": vocab_size * 7 // 8,
        "norm_before_residual": True,
    } | settings
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        tensors = {
            name: own.uniform_(0.6, 1.4) if "norm" in name else own.normal_(0, scale)
            for name, own in _build(config).state_dict().items()
        }
        known = torch.randperm(vocab_size)[: config["draft_vocab_size"]].sort().values
    if not (own_embedding or config.get("embed_requires_grad")):
        tensors["embed_tokens.weight"] = target.get_input_embeddings().weight.detach()
    if len(known) < vocab_size:
        tensors["d2t"] = known - torch.arange(len(known))
        tensors["t2d"] = torch.zeros(vocab_size, dtype=torch.bool).index_fill_(0, known, True)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class PaperEagle3:
    """Section 3.1 of the paper, over whole sequences."""

    def __init__(self, model: Path, folder: Path):
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype="float32").eval()
        self._config, tensors = (
            json.loads((folder / "config.json").read_text()),
            load_file(folder / "model.safetensors"),
        )
        self._token_ids = torch.arange(self._config["draft_vocab_size"]) + tensors.pop("d2t", 0)
        tensors.pop("t2d", None)
        self._head = _build(self._config).eval()
        self._head.load_state_dict(tensors)

    @torch.inference_mode()
    def observe(self, token_ids):
        """[1, num_tokens, the hidden size times the number of observed layers]"""
        layers, states = self.model.model.layers, []
        hooks = [layers[0].register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))]
        hooks += [own.register_forward_hook(lambda _, __, output: states.append(output)) for own in layers]
        self.model.model(torch.tensor([token_ids]), use_cache=False)
        for hook in hooks:
            hook.remove()
        depths = self._config.get("eagle_aux_hidden_state_layer_ids") or [
            2,
            len(layers) // 2,
            len(layers) - 3,
        ]
        return torch.cat([states[depth] for depth in sorted(depths)], -1)

    @torch.inference_mode()
    def logits(self, token_ids, drafts):
        """[len(drafts), vocab_size]: for each draft after `token_ids`, given those before it."""
        head, config, observed = self._head, self._config, self.observe(token_ids[:-1])
        if config.get("norm_before_fc"):
            observed = head.input_norm(observed)
        if config.get("fc_norm"):
            parts = zip(head.fc_norm, observed.chunk(len(head.fc_norm), -1), strict=True)
            observed = torch.cat([norm(part) for norm, part in parts], -1)
        hidden, logits = head.fc(observed), torch.full((len(drafts), head.config.vocab_size), -torch.inf)
        for depth in range(len(drafts)):
            output = self._layers(
                head.embed_tokens(torch.tensor([[*token_ids[1:], *drafts[:depth]]])), hidden
            )
            logits[depth, self._token_ids] = head.lm_head(head.norm(output))[0, -1]
            hidden = torch.cat(
                [hidden, (head.norm(output) if config.get("norm_output") else output)[:, -1:]], 1
            )
        return logits

    def _layers(self, embedded, hidden):
        head, positions = self._head, torch.arange(hidden.shape[1])
        first, *others = head.layers
        distances, rotary = positions[:, None] - positions, head.rotary_emb(hidden, positions[None])

        def context(index):
            kinds = getattr(head.config, "layer_types", None)
            reach = (
                head.config.sliding_window
                if kinds and kinds[index] == "sliding_attention"
                else len(positions)
            )
            mask = torch.where((distances >= 0) & (distances < reach), 0.0, -torch.inf)
            return {"attention_mask": mask[None, None], "position_embeddings": rotary}

        normed = first.hidden_norm(hidden)
        attended, _ = first.self_attn(torch.cat([first.input_layernorm(embedded), normed], -1), **context(0))
        hidden = (normed if self._config["norm_before_residual"] else hidden) + attended
        hidden = hidden + first.mlp(first.post_attention_layernorm(hidden))
        for index, layer in enumerate(others, 1):
            hidden = layer(hidden, **context(index))
        return hidden


def _build(config):
    """transformers' decoder, with the head's further modules under their stored names."""
    layer = AutoConfig.for_model(**config["transformer_layer_config"])
    head, size = AutoModel.from_config(layer, attn_implementation="eager"), layer.hidden_size
    num_observed = len(config.get("eagle_aux_hidden_state_layer_ids") or range(3))
    first = head.layers[0]
    for name in ("q_proj", "k_proj", "v_proj"):
        num_outputs = getattr(first.self_attn, name).out_features
        setattr(first.self_attn, name, nn.Linear(2 * size, num_outputs, layer.attention_bias))
    first.hidden_norm = nn.RMSNorm(size, layer.rms_norm_eps)
    head.fc = nn.Linear(num_observed * size, size, bias=False)
    head.lm_head = nn.Linear(size, config["draft_vocab_size"], bias=False)
    if config.get("norm_before_fc"):
        head.input_norm = nn.RMSNorm(num_observed * size, layer.rms_norm_eps)
    if config.get("fc_norm"):
        head.fc_norm = nn.ModuleList(nn.RMSNorm(size, layer.rms_norm_eps) for _ in range(num_observed))
    return head
