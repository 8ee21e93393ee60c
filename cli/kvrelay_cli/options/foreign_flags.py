"""Options that people bring from vLLM, or that name a feature we lack. Each is refused with what to do."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay_cli.options.table import OPTIONS
from kvrelay_core.errors import StartupError


@dataclass(frozen=True, slots=True)
class ForeignFlag:
    advice: str
    harmless: tuple[str, ...] = ()  # values that ask for what kvrelay does anyway


def _each(names: str, advice: str, *harmless: str) -> dict[str, ForeignFlag]:
    return dict.fromkeys(names.split(), ForeignFlag(advice, harmless))


# fmt: off
REFUSALS = {
    **_each("distributed-executor-backend", "Each rank is a process, started by its node.", "mp"),
    **_each("headless data-parallel-address data-parallel-size-local data-parallel-rank",
            "For a worker on several machines, use --nnodes, --node-rank and --master-addr."),
    **_each("prefill-context-parallel-size", "A prompt's tokens are not split among ranks. To split its KV, "
            "use --prefill-decode-context-parallel-size.", "1"),
    **_each("speculative-config", "Use --speculate mtp:3 or --speculate ngram:4."),
    **_each("calculate-kv-scales", "FP8 KV is stored unscaled."),
    **_each("enable-lora lora-modules max-loras max-lora-rank",
            "Merge the adapter into the weights, and serve the result."),
    **_each("trust-remote-code", "A checkpoint's own code is never run, and no supported model needs it."),
    **_each("load-format", "Weights are read from safetensors only.", "auto", "safetensors"),
    **_each("kv-cache-memory-bytes num-gpu-blocks-override", "Use --kv-cache-size, as in 16GiB."),
    **_each("swap-space kv-offloading-size kv-offloading-backend", "Use --cpu-cache-size, as in 40GiB."),
    **_each("cpu-offload-gb", "Weights stay on the device. For KV in host memory, use --cpu-cache-size."),
    **_each("kv-transfer-config",
            "KV transfer is built in. Use --prefill N and --decode N; --kv-transports chooses the link."),
    **_each("enable-chunked-prefill", "Prefill is always chunked, by --max-num-batched-tokens.",
            "true"),
    **_each("long-prefill-token-threshold max-num-partial-prefills", "Use --max-num-batched-tokens."),
    **_each("scheduling-policy", "A request's `priority` field is always honoured.", "priority"),
    **_each("compilation-config cudagraph-capture-sizes max-cudagraph-capture-size max-seq-len-to-capture",
            "There is no torch.compile step, and graph sizes follow --max-num-seqs. See --enforce-eager."),
    **_each("attention-backend", "There is one set of attention kernels, and another for --deterministic."),
    **_each("rope-scaling rope-theta", "Use --hf-overrides '{\"rope_parameters\": {...}}'."),
    **_each("download-dir", "Set the variable HF_HOME."),
    **_each("hf-token", "Set the variable HF_TOKEN."),
    **_each("tokenizer tokenizer-revision", "Put the tokenizer's files in the model's folder."),
    **_each("tokenizer-mode", "The tokenizer is the one that transformers loads.", "auto"),
    **_each("seed", "Send `seed` with each request. For exact repeats, add --deterministic."),
    **_each("structured-outputs-config guided-decoding-backend",
            "Structured output is always on, through llguidance."),
    **_each("enable-auto-tool-choice", "Automatic tool choice needs no flag.", "true"),
    **_each("reasoning-parser", "Drop it: reasoning is split from content without a flag."),
    **_each("allowed-methods allowed-headers allow-credentials", "CORS has one option, --allowed-origins."),
    **_each("enable-prompt-tokens-details", "Usage always has cached_tokens.", "true"),
    **_each("disable-log-requests disable-log-stats disable-uvicorn-access-log",
            "Requests and statistics are not logged; see /metrics.", "true"),
    **_each("enable-log-requests uvicorn-log-level", "Requests are not logged; see /metrics."),
    **_each("ssl-keyfile ssl-certfile ssl-ca-certs", "End TLS in a proxy in front of the router."),
    **_each("api-server-count", "Run several `kvrelay router` processes over the same --workers."),
    **_each("runner task convert", "Only text generation is served.", "auto", "generate"),
    **_each("limit-mm-per-prompt mm-processor-kwargs", "Only text is served."),
    **_each("shutdown-timeout", "Use --drain-timeout."),
    **_each("cluster-secret",
            "Any user can read a command line. Set KVRELAY_CLUSTER_SECRET, or put it in the --config file."),
    **_each("accepted-cluster-secret",
            "Any user can read a command line. Set KVRELAY_ACCEPTED_CLUSTER_SECRET, or use --config."),
}
# fmt: on
_SHORT_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
    "-cc": "--compilation-config",
}


def refuse_unless_harmless(name: str, value: str, where: str) -> None:
    refusal = REFUSALS[name]
    if value.lower() not in refusal.harmless:
        raise StartupError(f"{where} is not supported. {refusal.advice}")


def screen(arguments: Sequence[str]) -> list[str]:
    """Rewrites vLLM's forms for the parser: underscores, short flags and several values after one flag.

    Harmless foreign flags are dropped.
    """
    command, *rest = arguments
    kept, has_model = [command], False
    further: list[tuple[str, str]] = []  # each word after a secret's value, with that flag
    while rest:
        argument = rest.pop(0)
        flag, equals, value = argument.partition("=")
        flag = _SHORT_FLAGS.get(flag, flag)
        if not flag.startswith("--"):
            kept.append(argument)
            has_model = has_model or not flag.startswith("-")
            continue
        flag = flag.replace("_", "-")
        name = flag[2:].partition(".")[0]  # vLLM also takes --compilation-config.mode
        if name in REFUSALS:
            if not equals:
                takes_value = rest and "true" not in REFUSALS[name].harmless
                value = rest.pop(0) if takes_value else "true"
            refuse_unless_harmless(name, value, flag)
        elif name.startswith("no-") and name[3:] in REFUSALS:
            refuse_unless_harmless(name[3:], "false", flag)
        else:
            option = OPTIONS.get(name)
            takes_value = name in ("config", "worker") or (option is not None and not option.is_switch)
            if takes_value and not equals and rest:
                equals, value = "=", rest.pop(0)  # a value, even if it looks like a flag
            kept.append(flag + equals + value)
            has_model = has_model or name == "model"
            if option is not None and option.secret:
                if _is_flag(value):  # as after `--api-key $UNSET`
                    raise StartupError(f"{flag} has no value. Give one, or drop the flag.")
                while rest and not rest[0].startswith("-"):
                    further.append((flag, rest.pop(0)))
    if further and not has_model and _is_model(further[-1][1], kept):
        kept.append(further.pop()[1])
    for flag, word in further:
        if not OPTIONS[flag[2:]].repeatable:
            raise StartupError(f"{flag} takes one value. Put one that has spaces in quotes.")
        kept.append(f"{flag}={word}")
    return kept


def _is_flag(word: str) -> bool:
    name = word.partition("=")[0].replace("_", "-").removeprefix("--").removeprefix("no-")
    return word in _SHORT_FLAGS or (word.startswith("--") and name in (*OPTIONS, *REFUSALS, "config"))


def _is_model(word: str, arguments: Sequence[str]) -> bool:
    """Tells `--api-key KEY MODEL` from two keys. A model must not become a key, nor a key be printed."""
    if os.path.isdir(os.path.expanduser(word)):
        return True
    if not re.fullmatch(r"[\w.~/-]*/[\w.-]+", word):
        return False
    has_file = any(argument.startswith("--config=") for argument in arguments)
    if has_file or os.environ.keys() & {"KVRELAY_CONFIG", "KVRELAY_MODEL"}:
        raise StartupError(
            "The last word after a key could be MODEL or another key. Put MODEL first, or repeat --api-key."
        )
    return True
