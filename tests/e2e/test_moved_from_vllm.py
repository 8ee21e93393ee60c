"""`kvrelay serve` with the flags that a deployment of vLLM brings along."""

import json
import shutil
import ssl

import httpx
import pytest

from testing.certificates import issue, make_authority
from testing.servers import serve


@pytest.mark.slow
@pytest.mark.needs("openssl")
def test_tls_names_a_root_path_and_a_tokenizer_from_elsewhere(checkpoint, tmp_path):
    model, words = shutil.copytree(checkpoint(), tmp_path / "model"), tmp_path / "words"
    words.mkdir()
    for file in (*model.glob("tokenizer*"), *model.glob("*.jinja")):
        shutil.move(file, words)
    (model / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for file, auto_map in (
        (model / "config.json", {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}),
        (words / "tokenizer_config.json", {"AutoTokenizer": ["code.Tokenizer", "code.Tokenizer"]}),
    ):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"auto_map": auto_map}))
    shutil.copy(model / "code.py", words)
    own = issue(make_authority(tmp_path / "authority"), tmp_path / "tls", name="localhost")
    flags = [
        *(
            "--served-model-name",
            "a",
            "b",
            "--tokenizer",
            words,
            "--root-path",
            "/llm",
            "--trust-remote-code",
        ),
        *("--ssl-certfile", own / "tls.crt", "--ssl-keyfile", own / "tls.key"),
        *("--ssl-ca-certs", own / "ca.crt", "--ssl-cert-reqs", "2", "--colocate", "--device=cpu"),
    ]
    context = ssl.create_default_context(cafile=own / "ca.crt")
    context.load_cert_chain(own / "tls.crt", own / "tls.key")
    with serve(model, *flags, wait=False) as server:
        server.wait_for(lambda: f"https://{server.address}/v1" in server.log, "its banner")
        body = {
            "model": "b",
            "messages": [{"role": "user", "content": "Hi"}],
            "structured_outputs": {"choice": ["yes", "no"]},  # the worker needs the tokenizer for this
        }
        url = f"https://localhost:{server.port}/llm/v1/chat/completions"
        reply = httpx.post(url, json=body, verify=context, trust_env=False, timeout=120).json()
        assert (reply["model"], reply["choices"][0]["message"]["content"] in ("yes", "no")) == ("a", True)
        assert server.stop() == 0
    assert not (tmp_path / "ran").exists()
