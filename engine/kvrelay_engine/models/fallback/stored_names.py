"""Finds a model's weights in a checkpoint, by transformers' own rules for renaming and converting them."""

import re
from collections import defaultdict
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from kvrelay_core.errors import StartupError
from kvrelay_engine.layers.linear import Stacks
from kvrelay_engine.weights import Projection, WeightLoader, WeightShard
from kvrelay_engine.weights.checkpoint import Checkpoint

# Older checkpoints store these, though they follow from the config.
_MASK = re.compile(r"(attn|attention)\.(bias|masked_bias|causal_mask)$|inv_freq$")


@dataclass(slots=True)
class _Conversion:
    converter: Any
    sources: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by source pattern


class Naming:
    """The rules of a model, taken before any of its modules is replaced."""

    def __init__(self, model: Any, unused: frozenset[str]) -> None:
        self.model, self.unused = model, unused
        self.transforms = get_model_conversion_mapping(model)
        self.outline = model.state_dict()
        self.ignored = list(model._keys_to_ignore_on_load_unexpected or ())
        text = model.config.get_text_config()
        for index in range(getattr(text, "num_nextn_predict_layers", None) or 0):
            self.ignored.append(rf"layers\.{text.num_hidden_layers + index}\.")


class StoredNames:
    """Where one checkpoint has each weight. Without a checkpoint, they keep the model's names."""

    def __init__(self, naming: Naming, checkpoint: Checkpoint | None) -> None:
        self._naming, self._checkpoint = naming, checkpoint
        self._renamed: dict[str, str] = {}
        self._converted: dict[str, _Conversion] = {}  # by each of the weights that it makes
        self._spare: list[str] = []
        self._read(checkpoint.tensors if checkpoint else {})

    def _read(self, tensors: dict[str, Any]) -> None:
        naming, transforms = self._naming, deepcopy(self._naming.transforms)  # some have state
        renamings = [own for own in transforms if isinstance(own, loading.WeightRenaming)]
        converters = [own for own in transforms if isinstance(own, loading.WeightConverter)]
        by_pattern = {pattern: own for own in converters for pattern in own.source_patterns}
        originals = {name: tensor.name for name, tensor in tensors.items()}
        for name, original in list(originals.items()):  # a quantised module has no tensor of that name
            if name.endswith((".qweight", ".weight_packed")):
                originals[f"{name.rpartition('.')[0]}.weight"] = f"{original.rpartition('.')[0]}.weight"
        rename = partial(
            loading.rename_source_key,
            base_model_prefix=naming.model.base_model_prefix,
            meta_state_dict=naming.outline,
        )
        for name, original in sorted(originals.items(), key=lambda item: loading.dot_natural_key(item[1])):
            target, pattern = rename(original, renamings, converters)
            if target not in naming.outline and original in naming.outline:
                target, pattern = original, None
            if target in naming.unused:
                self._spare.append(name)
            elif target not in naming.outline:
                if _MASK.search(name) or any(re.search(own, target) for own in naming.ignored):
                    self._spare.append(name)
            elif pattern is None:
                self._renamed[target] = name
            else:
                converter = by_pattern[pattern]
                conversion = self._converted.setdefault(target, _Conversion(converter))
                conversion.sources[pattern].append(name)
                for other in converter.target_patterns[1:]:
                    self._converted[target.replace(converter.target_patterns[0], other)] = conversion

    def __contains__(self, weight: str) -> bool:
        return weight in self._renamed or weight in self._converted

    def name(self, weight: str) -> str:
        return self._renamed.get(weight, weight)

    def module(self, module: str) -> str | None:
        """The stored name of a module whose weight, and bias if any, are stored as the model has them."""
        stored = self.name(f"{module}.weight")
        prefix, bias = stored.removesuffix(".weight"), f"{module}.bias"
        if f"{module}.weight" in self._converted or prefix == stored or bias in self._converted:
            return None
        return prefix if self._renamed.get(bias, f"{prefix}.bias") == f"{prefix}.bias" else None

    def holder(self, module: str) -> str:
        """The stored name of a module that has linear layers."""
        children = (name.removesuffix(".weight") for name in self._renamed if name.startswith(f"{module}."))
        stored = (self.module(child) for child in children if child.rpartition(".")[0] == module)
        return next((name.rpartition(".")[0] for name in stored if name), module)

    def stacks(self, weight: str) -> Stacks | None:
        """Each expert's projections, if that stack of matrices is stored expert by expert."""
        if (conversion := self._converted.get(weight)) is None:
            return None
        converter, shape = conversion.converter, self._naming.outline[weight].shape
        steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
        merge, join = (loading.MergeModulelist, 0), (loading.Concatenate, 1)
        sources = [conversion.sources.get(pattern) for pattern in converter.source_patterns]
        found = [re.fullmatch(r"(.*)\.\d+\.([^.]+)\.weight", names[0]) for names in sources if names]
        if (
            steps not in ([merge], [merge, join])
            or len(shape) != 3
            or len(found) < len(sources)
            or None in found
        ):
            return None
        sizes = shape[1] // len(found), shape[2]
        return [
            [Projection(f"{own[1]}.{expert}.{own[2]}", *sizes) for own in found if own]
            for expert in range(shape[0])
        ]

    def request(self, loader: WeightLoader, weights: dict[str, Tensor], linears: set[str]) -> None:
        """Queues the copies of these weights. Those of the `linears` may be stored quantised."""
        converted: dict[int, tuple[_Conversion, dict[str, Tensor]]] = {}
        for weight, into in weights.items():
            module = weight.removesuffix(".weight")
            if stacks := self.stacks(weight):
                loader.copy_dequantised(into.flatten(0, 1), [part for stack in stacks for part in stack])
            elif conversion := self._converted.get(weight):
                converted.setdefault(id(conversion), (conversion, {}))[1][weight] = into
            elif module in linears and (stored := self.module(module)):
                loader.copy_dequantised(into, [Projection(stored, into.shape[0], into.shape[1])])
            else:
                dtype = None if into.is_floating_point() else into.dtype
                loader.copy_whole(into, WeightShard(self.name(weight), tuple(into.shape), dtype=dtype))
        for conversion, targets in converted.values():
            self._request_conversion(loader, conversion, targets)
        loader.checkpoint.skip(*self._spare)
        stored_names = (*self._renamed.values(), *self._naming.outline)
        loader.checkpoint.model_roots |= {name.partition(".")[0] for name in stored_names}

    def _request_conversion(
        self, loader: WeightLoader, conversion: _Conversion, targets: dict[str, Tensor]
    ) -> None:
        sources = [(pattern, name) for pattern, names in conversion.sources.items() for name in names]
        first = next(name for name, own in self._converted.items() if own is conversion)
        model = self._naming.model

        def convert(*tensors: Tensor) -> dict[str, Tensor]:
            converter = deepcopy(conversion.converter)
            for (pattern, name), tensor in zip(sources, tensors, strict=True):
                converter.add_tensor(first, name, pattern, tensor)
            made = converter.convert(first, model=model, config=model.config)
            return {name: own[0] if isinstance(own, list) else own for name, own in made.items()}

        def fill(*tensors: Tensor) -> None:
            made = convert(*tensors)
            for name, into in targets.items():
                into.copy_(made[name])

        listed = ", ".join(name for _, name in sources[:4])
        fault = (
            f"The weights in {loader.checkpoint.folder} do not match the model's config. {listed} cannot "
            f"be converted to {', '.join(targets)}. Use an unquantised checkpoint, and check --hf-overrides."
        )
        try:
            shards = [WeightShard(name, loader.checkpoint.stored(name).shape) for _, name in sources]
            made = convert(*(torch.empty(shard.shape, device="meta") for shard in shards))
        except (KeyError, RuntimeError, ValueError, IndexError) as error:
            raise StartupError(fault) from error
        if any(name not in made or made[name].shape != into.shape for name, into in targets.items()):
            raise StartupError(fault)
        loader.convert(shards, fill)
