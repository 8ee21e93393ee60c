"""Other people's programs, unchanged, against the real service.

They pin their own dependencies, so install each apart, and put it on PATH:

    pipx install schemathesis==4.32.5 guidellm==0.8.1 'lm-eval[api,hf]==0.4.13'
    micromamba install --channel conda-forge grpcurl
    pytest -m slow tests/router/test_outside_tools.py --gsm8k=FILE
"""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from testing import REPOSITORY
from testing.servers import serve

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_PROBLEMS = 50


@pytest.mark.needs("buf")
def test_the_protos_pass_buf_lint():
    subprocess.run(["buf", "lint"], cwd=REPOSITORY / "protos", check=True)


@pytest.fixture(scope="module")
def tiny(checkpoint):
    with serve(checkpoint(), "--colocate", "--max-model-len=256", "--failure-timeout=60") as server:
        yield server


@pytest.mark.slow
@pytest.mark.needs("grpcurl")
def test_grpcurl_works_by_reflection(tiny):
    request = json.dumps({"prompt": "Once", "parameters": {"max_tokens": 2}})
    command = [
        "grpcurl",
        "-plaintext",
        "-d",
        request,
        tiny.grpc_address,
        "kvrelay.v1.InferenceService/Generate",
    ]
    assert "FINISH_REASON_" in subprocess.check_output(command, text=True)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.needs("schemathesis")
def test_schemathesis_finds_no_server_error_and_harms_no_stream(tiny, tmp_path):
    def stream():
        events = tiny.stream(prompt=[5, 6, 7], max_tokens=200, ignore_eos=True)
        return [token_id for event in events for token_id in event["choices"][0]["token_ids"]]

    expected, pid = stream(), tiny.workers()[0]["pid"]
    command = [
        "schemathesis", "run", f"{tiny.url}/openapi.json", "--phases=coverage,fuzzing", "--max-examples=100",
        "--checks=not_a_server_error,response_schema_conformance,content_type_conformance", "--seed=1",
        "--request-timeout=120", "--suppress-health-check=all",
    ]  # fmt: skip
    with ThreadPoolExecutor() as threads:
        fuzzing = threads.submit(subprocess.run, command, cwd=tmp_path, check=True)
        while not fuzzing.done():
            assert stream() == expected
        fuzzing.result()
    tiny.wait_idle()
    assert tiny.workers()[0]["pid"] == pid


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.needs("guidellm")
def test_guidellm(tiny, tmp_path):
    command = [
        "guidellm", "run", f"--backend=kind=openai_http,target={tiny.url}", "--disable-progress",
        "--profile=kind=concurrent,streams=4", "--constraint=kind=max_requests,count=12",
        "--data=kind=synthetic_text,prompt_tokens=48,output_tokens=16", "--output=kind=json,path=report.json",
    ]  # fmt: skip
    subprocess.run(command, cwd=tmp_path, check=True)
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    totals = benchmark["metrics"]["request_totals"]
    assert (totals["successful"], totals["errored"]) == (12, 0)


def write_tasks(folder, gsm8k):
    """GSM8K with one example, and a choice between each right answer and a wrong one."""
    numbers = [problem["answer"].rpartition("#### ")[2] for problem in gsm8k]
    rows = [problem | {"choices": [n, f"{n}1"]} for problem, n in zip(gsm8k, numbers, strict=True)]
    files = {"test": folder / "test.jsonl", "train": folder / "train.jsonl"}
    files["test"].write_text("\n".join(map(json.dumps, rows[:NUM_PROBLEMS])))
    files["train"].write_text(json.dumps(rows[-1]))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {split: str(path) for split, path in files.items()}},
        "test_split": "test",
        "fewshot_split": "train",
        "doc_to_text": "Question: {{question}}\nAnswer:",
    }
    solve = {
        "output_type": "generate_until", "doc_to_target": "answer", "num_fewshot": 1,
        "generation_kwargs": {"until": ["Question:", "<|im_end|>"], "max_gen_toks": 128, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": [",", "(?s).*#### ", r"\s"]}],
    }  # fmt: skip
    choose = {
        "output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }  # fmt: skip
    for name, task in {"solve": solve, "choose": choose}.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))


def evaluate(folder, back_end, arguments):
    """What the model answered. Its scores on GSM8K are too near zero to tell two back ends apart."""
    command = [
        "lm_eval", f"--model={back_end}", f"--model_args={arguments}", "--device=cpu", "--batch_size=25",
        "--tasks=solve,choose", f"--include_path={folder}", f"--output_path={back_end}", "--log_samples",
    ]  # fmt: skip
    subprocess.run(command, cwd=folder, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})

    def responses(task):
        lines = next((folder / back_end).rglob(f"samples_{task}_*")).read_text().splitlines()
        samples = sorted(map(json.loads, lines), key=lambda sample: sample["doc_id"])
        return [response[0] for sample in samples for response in sample["resps"]]

    return responses("solve"), [float(logprob) for logprob, _ in responses("choose")]


@pytest.mark.slow
@pytest.mark.timeout(7200)
@pytest.mark.needs("lm_eval")
def test_lm_eval_gets_the_answers_of_its_transformers_back_end(gsm8k, tmp_path):
    write_tasks(tmp_path, gsm8k)
    with serve(SMOLLM2, "--device=cpu", "--failure-timeout=60") as server:
        arguments = f"model={SMOLLM2},base_url={server.url}/v1/completions,timeout=3000"
        texts, logprobs = evaluate(tmp_path, "local-completions", arguments)
    expected_texts, expected_logprobs = evaluate(tmp_path, "hf", f"pretrained={SMOLLM2},dtype=float32")
    assert len(texts) == NUM_PROBLEMS
    assert texts == expected_texts
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-3)
