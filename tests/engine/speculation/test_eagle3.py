"""EAGLE-3 heads draft what the paper says, and change no output."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay_core.config import Speculation
from kvrelay_core.errors import StartupError
from kvrelay_core.request import SamplingParams
from testing.checkpoints import random_prompt
from testing.eagle3 import PaperEagle3, write_head
from testing.servers import serve
from tests.engine.speculation.rig import Rig, assert_same

IDS = "eagle_aux_hidden_state_layer_ids"
WINDOWED = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 9,
    "use_sliding_window": True,
}
HEADS = {
    "as published": ("llama", {"num_hidden_layers": 8}, {}),
    "two qwen3 layers": (
        "qwen3_next",
        {},
        {IDS: [0, 3, 4], "fc_norm": True, "norm_output": True, "embed_requires_grad": True}
        | {"layer": {"model_type": "qwen3", "num_hidden_layers": 2} | WINDOWED},
    ),
    "every token": (
        "deepseek_v3",
        {},
        {IDS: [1, 2], "norm_before_fc": True, "norm_before_residual": False, "draft_vocab_size": 512}
        | {"layer": {"attention_bias": True}, "own_embedding": True},
    ),
}


@pytest.fixture
def pair(checkpoint, tmp_path, request):
    family, config, settings = HEADS[getattr(request, "param", "as published")]
    model = checkpoint(family, **config)
    return model, write_head(model, tmp_path / "head", **settings)


def eagle3(head):
    return Speculation("eagle3", 3, head=str(head))


@pytest.mark.parametrize("pair", HEADS, indirect=True)
def test_drafts_are_the_papers_and_the_output_is_unchanged(pair):
    (model, head), drafted = pair, []
    rig = Rig(model, eagle3(head), padded=True)
    complete = rig.scheduler.update_from_output

    def note_drafts(step, output):
        complete(step, output)
        greedy = (
            own for own in step.decodes if own.will_continue and not own.continuation.params.temperature
        )
        drafted.extend((list(own.token_ids), own.drafts) for own in greedy)

    rig.scheduler.update_from_output = note_drafts
    # The first is cut into chunks. So hot, the noise that a draft shares with its token often decides both.
    prompts = [random_prompt(60), random_prompt(9)]
    params = [SamplingParams(6, temperature=0), SamplingParams(20, temperature=4.0)]
    assert_same(rig.generate(prompts, params), Rig(model, None).generate(prompts, params))
    rig.assert_some_drafts_were_accepted_and_some_rejected()
    paper = PaperEagle3(model, head)
    assert len(drafted) > 2
    for token_ids, drafts in drafted:
        assert paper.logits(token_ids, drafts).argmax(-1).tolist() == drafts


@pytest.mark.slow
@pytest.mark.parametrize("pair", HEADS, indirect=True)
def test_the_speculators_package_reads_these_heads_and_agrees(pair):
    speculators = pytest.importorskip("speculators")
    (model, head), token_ids, logits = pair, random_prompt(30), []
    paper, config = PaperEagle3(model, head), speculators.SpeculatorModelConfig.from_pretrained(head)
    config.transformer_layer_config._attn_implementation = "eager"
    theirs = speculators.SpeculatorModel.from_pretrained(head, config=config).eval()
    theirs.lm_head.register_forward_hook(lambda _, __, output: logits.append(output[0, 19]))
    following = torch.tensor([token_ids[1:]])
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        theirs(paper.observe(token_ids[:-1]), following, torch.zeros_like(following), ttt_steps=3)
    ours = paper.logits(token_ids[:21], token_ids[21:24])
    # In training, a draft's window stays where its first draft's was.
    depth = 1 if theirs.uses_sliding_window_attn else 3
    torch.testing.assert_close(
        ours[:depth, ours[0].isfinite()], torch.stack(logits)[:depth], atol=1e-3, rtol=0
    )


def test_a_head_for_another_model_or_in_another_format_is_refused(pair):
    model, head = pair
    config, tensors = json.loads((head / "config.json").read_text()), load_file(head / "model.safetensors")
    layer = config["transformer_layer_config"]
    for changes, stored, message in [
        ({"speculators_model_type": None}, {}, "speculators convert"),
        ({"transformer_layer_config": layer | {"hidden_size": 128}}, {}, "hidden size of 128"),
        ({"transformer_layer_config": layer | {"model_type": "gemma"}}, {}, "only llama and qwen3"),
        ({"transformer_layer_config": layer | {"partial_rotary_factor": 0.5}}, {}, "head .* has a partial"),
        ({"fc_norm": True, "norm_before_fc": True}, {}, "false if norm_before_fc"),
        ({}, {"fc.bias": torch.zeros(4)}, "Unexpected: fc.bias"),
        ({IDS: [1, 2, 9]}, {}, "from 0 to the model's 8 layers"),
        ({IDS: [1, 2]}, {}, "Misshapen: fc.weight"),
        ({}, {"d2t": tensors["d2t"] + 100}, "outside the model's 512"),
    ]:
        (head / "config.json").write_text(json.dumps(config | changes))
        save_file({name: own.clone() for name, own in (tensors | stored).items()}, head / "new")
        (head / "new").replace(head / "model.safetensors")
        with pytest.raises(StartupError, match=message):
            Rig(model, eagle3(head))


def test_a_heads_copy_of_the_models_embedding_takes_no_memory(pair):
    model, head = pair
    tensors = {name: own.clone() for name, own in load_file(head / "model.safetensors").items()}
    save_file(tensors | {"embed_tokens.weight": tensors["embed_tokens.weight"].bfloat16()}, head / "new")
    (head / "new").replace(head / "model.safetensors")
    loaded = Rig(model, eagle3(head)).runner.model
    assert loaded.draft_model.embed_tokens is loaded.model.embed_tokens


def test_workers_share_kv_only_if_their_heads_are_the_same(pair, tmp_path):
    model, head = pair
    others = [{}, {"seed": 1}, {"norm_before_residual": False}]
    heads = [head, *(write_head(model, tmp_path / str(index), **own) for index, own in enumerate(others))]
    first, *digests = (Rig(model, eagle3(own)).runner.model.head_digest for own in heads)
    assert [digest == first for digest in digests] == [True, False, False]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("layout", ["-pp=2 --prefill-pipeline-parallel-size=1", "-pp=3 -tp=2 --colocate"])
def test_a_head_accepts_as_many_drafts_across_a_hand_off_and_ranks(pair, layout):
    (model, head), prompt = pair, random_prompt(40)
    rig = Rig(model, eagle3(head))
    (expected,) = rig.generate([prompt], SamplingParams(60, temperature=2.0))
    config = json.dumps({"method": "eagle3", "model": str(head), "num_speculative_tokens": 3})
    flags = "--device=cpu", "--failure-timeout=600", f"--speculative-config={config}", *layout.split()
    with serve(model, *flags) as server:
        reply = server.complete(prompt, max_tokens=60, temperature=2.0, seed=0, ignore_eos=True)
        assert reply["token_ids"] == expected.token_ids
        server.wait_for(lambda: server.total("generated_tokens") == 60, "its totals")
        assert server.total("accepted_tokens") == rig.total("accepted_tokens") > 0
