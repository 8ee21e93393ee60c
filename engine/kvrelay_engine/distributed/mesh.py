"""A rank's place among the ranks of its worker."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import torch

from kvrelay_core.config import EngineConfig
from kvrelay_core.errors import StartupError
from kvrelay_engine.distributed.group import Group

# Makes a torch.distributed backend from a group's name, this rank's number in it, and its size.
Connect = Callable[[str, int, int], Any]


@dataclass(frozen=True, slots=True)
class Mesh:
    """This rank's process groups, one for each kind of parallelism.

    Ranks are numbered by replica, then pipeline stage, then tensor rank. The default is a lone rank.
    """

    world: Group = field(default_factory=Group)
    tensor: Group = field(default_factory=Group)  # share each layer's heads and features
    context: Group = field(default_factory=Group)  # neighbouring tensor ranks that interleave one head's KV
    pipeline: Group = field(default_factory=Group)  # share the layers
    data: Group = field(default_factory=Group)  # replicas, each with its own sequences and pool
    # With expert parallelism, a stage's ranks in every replica, which share the experts. Otherwise one rank.
    expert: Group = field(default_factory=Group)
    stage_layers: tuple[int, ...] | None = None

    @property
    def is_first_stage(self) -> bool:
        return self.pipeline.rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pipeline.rank == self.pipeline.size - 1

    def layers(self, num_layers: int, joined: Collection[int] = ()) -> range:
        """This stage's layers. No stage starts at one of `joined`.

        By default the last stage gets the fewest, since it has the head.
        """
        stages = self.pipeline.size
        counts = self.stage_layers or [(num_layers + stages - 1 - stage) // stages for stage in range(stages)]
        if len(counts) != stages or sum(counts) != num_layers or min(counts) < 1:
            raise StartupError(
                f"The model's {num_layers} layers cannot be split as {','.join(map(str, counts))} over "
                f"{stages} stages. Each needs a layer: correct --pipeline-layers or --pipeline-parallel-size."
            )
        wanted = [0, *accumulate(counts)]
        starts = _nearest_starts(wanted, joined)
        if self.stage_layers and starts != wanted:
            raise StartupError(
                f"--pipeline-layers starts a stage at layer {min(set(wanted) & set(joined))}, which uses an "
                "earlier layer's results and must stay with it. Leave the flag out, or use "
                f"--pipeline-layers {','.join(str(stop - start) for start, stop in pairwise(starts))}."
            )
        return range(starts[self.pipeline.rank], starts[self.pipeline.rank + 1])


def _nearest_starts(wanted: Sequence[int], joined: Collection[int]) -> list[int]:
    """Moves each stage's start off the `joined` layers. Both lists end with the number of layers."""
    *stages, num_layers = wanted
    allowed = [index for index in range(1, num_layers) if index not in joined]
    if len(allowed) + 1 < len(stages):
        raise StartupError(
            "Some of the model's layers use an earlier layer's results and must stay with it, so it splits "
            f"into at most {len(allowed) + 1} stages. Lower --pipeline-parallel-size."
        )
    starts = [0]
    for stage, start in enumerate(stages[1:], 1):
        num_later = len(stages) - 1 - stage
        choices = [index for index in allowed[: len(allowed) - num_later] if index > starts[-1]]
        starts.append(min((abs(index - start), -index, index) for index in choices)[-1])
    return [*starts, num_layers]


def connect_mesh(config: EngineConfig, rank: int, connect: Connect) -> Mesh:
    """Create this rank's process groups. Every rank of the worker must call it."""
    shape = config.data_parallel_size, config.pipeline_parallel_size, config.tensor_parallel_size
    ranks = torch.arange(config.num_ranks).view(shape)
    backends: dict[tuple[int, ...], Any] = {}

    def group(flag: str, candidates: Sequence[list[int]]) -> Group:
        members = tuple(next(members for members in candidates if rank in members))
        if len(members) > 1 and members not in backends:
            backends[members] = connect(",".join(map(str, members)), members.index(rank), len(members))
        backend = backends.get(members)
        return Group(flag, members.index(rank), len(members), backend, ordered_sums=config.deterministic)

    def along(axis: int) -> list[list[int]]:
        return ranks.movedim(axis, -1).flatten(0, 1).tolist()

    stages = ranks.movedim(1, 0).flatten(1) if config.expert_parallel else ranks.view(-1, 1)
    return Mesh(
        world=group("number of ranks", ranks.view(1, -1).tolist()),
        tensor=group("--tensor-parallel-size", along(2)),
        context=group(
            "--decode-context-parallel-size", ranks.view(-1, config.context_parallel_size).tolist()
        ),
        pipeline=group("--pipeline-parallel-size", along(1)),
        data=group("--data-parallel-size", along(0)),
        expert=group("product of --tensor-parallel-size and --data-parallel-size", stages.tolist()),
        stage_layers=config.pipeline_layers,
    )
