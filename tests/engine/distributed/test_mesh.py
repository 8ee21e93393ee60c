"""How layers are dealt to pipeline stages."""

import pytest

from kvrelay_core.errors import StartupError
from kvrelay_engine.distributed.group import Group
from kvrelay_engine.distributed.mesh import Mesh

NUM_LAYERS = 78
JOINED = {index for index in range(3, NUM_LAYERS) if index % 4 != 2}  # GLM-5.2's layers without an indexer


def stages(count, joined=JOINED, stage_layers=None):
    meshes = (Mesh(pipeline=Group(rank=rank, size=count), stage_layers=stage_layers) for rank in range(count))
    return [mesh.layers(NUM_LAYERS, joined) for mesh in meshes]


def test_the_last_stages_get_the_fewest_layers():
    assert [len(held) for held in stages(4, joined=())] == [20, 20, 19, 19]


@pytest.mark.parametrize("count", range(1, 22))
def test_no_stage_starts_with_a_layer_that_needs_an_earlier_one(count):
    split = stages(count)
    assert [index for held in split for index in held] == list(range(NUM_LAYERS))
    assert not {held[0] for held in split} & JOINED
    assert max(map(len, split)) <= NUM_LAYERS / count + 4


def test_a_split_that_parts_joined_layers_is_refused_with_one_that_does_not():
    with pytest.raises(StartupError, match=r"at layer 39, .* --pipeline-layers 38,40\.$"):
        stages(2, stage_layers=(39, 39))
    assert stages(2, stage_layers=(38, 40)) == [range(38), range(38, 78)]
    with pytest.raises(StartupError, match=r"at most 21 stages\. Lower --pipeline-parallel-size"):
        stages(22)
