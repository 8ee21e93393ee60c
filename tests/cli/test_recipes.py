"""The command lines of github.com/vllm-project/recipes, for the families that are served here."""

import re
import shlex

import pytest

from kvrelay_cli.commands.roles import build_router_config
from kvrelay_cli.hub.resolve import resolve_model
from kvrelay_cli.options.parallelism import engine_config
from kvrelay_cli.supervisor.hardware import Hardware
from kvrelay_cli.supervisor.layout import plan_workers
from testing.checkpoints import MAX_POSITIONS
from testing.mtp import add_mtp
from testing.servers import serve

LLAMA_YAML = """kv-cache-dtype: fp8
compilation-config: '{"pass_config":{"enable_fi_allreduce_fusion":true,"enable_attn_fusion":true}}'
async-scheduling: true
no-enable-prefix-caching: true
max-num-batched-tokens: 8192
"""
# What follows `vllm serve MODEL`, by family. The first of each is also started.
RECIPES = {
    "llama": ["--config llama.yaml --tensor-parallel-size 1 --max-num-seqs 512 --max-model-len 10240"],
    "qwen3": [
        "--seed 42 --disable-log-requests --gpu-memory-utilization 0.98 --max-num-batched-tokens 2048 "
        "--max-num-seqs 256 --tensor-parallel-size 4 --max-model-len 4096",
        "--host 0.0.0.0 --port 8000 --seed 42 --tensor-parallel-size 2 --data-parallel-size 1 "
        "--max-model-len 9216 --max-num-batched-tokens 4096 --max-num-seqs 135 --gpu-memory-utilization 0.98 "
        "--block-size 256 --kv-cache-dtype fp8 --no-enable-prefix-caching --async-scheduling",
        "--quantization awq --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3 "
        """--hf-overrides '{"rope_parameters":{"rope_type":"yarn","factor":4.0,"""
        """"original_max_position_embeddings":32768}}' --max-model-len 131072""",
    ],
    "qwen3_moe": [
        "--trust-remote-code -tp 4 --disable-log-requests --swap-space 32 --distributed-executor-backend mp "
        "--max-num-batched-tokens 32768 --max-model-len 32768 --no-enable-prefix-caching "
        "--gpu-memory-utilization 0.8",
        "--enable-expert-parallel --data-parallel-size 8 --enable-auto-tool-choice "
        "--tool-call-parser qwen3_coder",
    ],
    "qwen3_next": [
        "--tokenizer-mode auto --gpu-memory-utilization 0.8 "
        """--speculative-config '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}' """
        "--tensor-parallel-size 4 --no-enable-chunked-prefill",
        "--tensor-parallel-size 4 --served-model-name qwen3-next",
    ],
    "qwen3_5_moe": [
        "-dp 8 --enable-expert-parallel --mm-encoder-tp-mode data --mm-processor-cache-type shm "
        "--reasoning-parser qwen3 --enable-prefix-caching",
        "-tp 2 --enable-expert-parallel --language-model-only --reasoning-parser qwen3 "
        """--enable-prefix-caching --default-chat-template-kwargs '{"enable_thinking": false}'""",
        "--tensor-parallel-size 8 --max-model-len 262144 --reasoning-parser qwen3 "
        """--speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'""",
        """--hf-overrides '{"text_config": {"rope_parameters": {"mrope_interleaved": true, """
        """"mrope_section": [11, 11, 10], "rope_type": "yarn", "rope_theta": 10000000, "factor": 4.0, """
        """"partial_rotary_factor": 0.25, "original_max_position_embeddings": 262144}}}' """
        "--max-model-len 1010000",
    ],
    "deepseek_v3": [
        "--tensor-parallel-size 8 --enable-expert-parallel --max-model-len 32768 --max-num-seqs 1024 "
        "--max-num-batched-tokens 32768 --disable-log-requests --block-size 1 --trust-remote-code",
        "--trust-remote-code --tensor-parallel-size 8 --enable_expert_parallel",
        "--enable-expert-parallel --tensor-parallel-size 8 --served-model-name ds31 "
        "--enable-auto-tool-choice --tool-call-parser deepseek_v31",
    ],
    "deepseek_v32": [
        "--tensor-parallel-size 8 --trust-remote-code --kernel-config.enable_flashinfer_autotune=False "
        "--tokenizer-mode deepseek_v32 --tool-call-parser deepseek_v32 --enable-auto-tool-choice "
        "--reasoning-parser deepseek_v3",
        "-dp 8 --enable-expert-parallel "
        """--speculative-config '{"method":"mtp","num_speculative_tokens":3}'""",
    ],
    "glm_moe_dsa": [
        "--tensor-parallel-size 8 --speculative-config.method mtp "
        "--speculative-config.num_speculative_tokens 3 --tool-call-parser glm47 --reasoning-parser glm45 "
        "--enable-auto-tool-choice --served-model-name glm-5-fp8",
    ],
    "glm4_moe": ["-tp 8 --tool-call-parser glm45 --reasoning-parser glm45 --enable-auto-tool-choice"],
    "gpt_oss": [
        "--tool-call-parser openai --enable-auto-tool-choice --reasoning-parser openai_gptoss",
        "--tensor_parallel_size 8 --max-model-len 131072 --max-num-batched-tokens 10240 --max-num-seqs 128 "
        "--gpu-memory-utilization 0.85 --no-enable-prefix-caching --quantization mxfp4",
    ],
    "gemma4": [
        "--tensor-parallel-size 2 --max-model-len 16384 --gpu-memory-utilization 0.90 "
        "--enable-auto-tool-choice --reasoning-parser gemma4 --tool-call-parser gemma4 "
        "--limit-mm-per-prompt image=4,audio=1 --async-scheduling",
    ],
    "deepseek_v4": [
        "--trust-remote-code --block-size 256 --data-parallel-size 4 --enable-expert-parallel "
        "--tokenizer-mode deepseek_v4 --tool-call-parser deepseek_v4 --enable-auto-tool-choice "
        "--reasoning-parser deepseek_v4 --no-disable-hybrid-kv-cache-manager --kv-cache-dtype fp8",
        "-tp 8 --attention_config.use_fp4_indexer_cache=True --no-enable-flashinfer-autotune "
        """--max-model-len auto --speculative_config '{"method":"mtp","num_speculative_tokens":2}'""",
    ],
    "nemotron_h": [
        "--trust-remote-code --async-scheduling --mamba-ssm-cache-dtype float32 --enable-auto-tool-choice "
        "--tool-call-parser qwen3_coder --reasoning-parser-plugin nano_v3_reasoning_parser.py "
        "--reasoning-parser nano_v3",
    ],
    "kimi_k25": [
        "--trust-remote-code --tensor-parallel-size 8 --tool-call-parser kimi_k2 --enable-auto-tool-choice "
        "--reasoning-parser kimi_k2 --mm-encoder-tp-mode data",
    ],
    "minimax_m2": [
        "--tensor-parallel-size 4 --enable-expert-parallel --tool-call-parser minimax_m2 "
        "--reasoning-parser minimax_m2 --enable-auto-tool-choice --trust-remote-code --moe-backend triton "
        """--compilation-config '{"mode":3,"pass_config":{"fuse_minimax_qk_norm":true}}'""",
    ],
}


@pytest.fixture(autouse=True)
def _beside_its_yaml(tmp_path, monkeypatch):
    (tmp_path / "llama.yaml").write_text(LLAMA_YAML)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("line", [line for lines in RECIPES.values() for line in lines])
def test_a_recipe_passes_every_check_on_a_machine_with_eight_gpus(parse, line):
    settings = parse("serve", *shlex.split(line))
    plans = plan_workers(settings, Hardware(tuple("01234567"), cores=64))
    assert sum(engine_config(plan.role, settings).num_ranks for plan in plans) == 8
    config = build_router_config(settings, resolve_model(settings, weights=True))
    assert (config.tool_call_parser is None) == ("--tool-call-parser" not in line)
    if drafts := re.search(r"num_speculative_tokens\D+(\d)", line):
        speculation = engine_config("decode", settings).speculate
        assert (speculation.method, speculation.num_drafts) == ("mtp", int(drafts[1]))


@pytest.mark.slow
@pytest.mark.parametrize("family", RECIPES)
def test_a_recipe_starts_with_a_tiny_checkpoint(family, checkpoint, tmp_path):
    """Only the sizes shrink, to those of the checkpoint and of a small machine."""
    line = re.sub(r"(-parallel-size|-[td]p) [248]", r"\1 2", RECIPES[family][0])
    line = re.sub(r"(--max-model-len) \d+", rf"\1 {MAX_POSITIONS}", line)
    folder = add_mtp(checkpoint(family), tmp_path / "mtp") if "mtp" in line else checkpoint(family)
    with serve(folder, *shlex.split(line), "--colocate", "--device=cpu", "--kv-cache-size=16MiB") as server:
        reply = server.post(
            "/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], max_tokens=4
        )
        assert reply["choices"][0]["token_ids"]
        assert server.log.count("--trust-remote-code has no effect") == line.count("--trust-remote-code")
