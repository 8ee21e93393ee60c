import pytest

from kvrelay_core.config import ModelSource, RouterConfig
from kvrelay_core.errors import StartupError
from kvrelay_router.served_model import load_served_model
from tests.router.harness import write_model_folder


def load(folder, **generation):
    source = ModelSource("tiny", write_model_folder(folder, **generation), digest="")
    return load_served_model(RouterConfig(source, "tiny", workers=()))


def test_published_sampling_defaults_are_taken(tmp_path):
    model = load(tmp_path, temperature=0.7, top_k=20.0, top_p=1, min_p=None, do_sample=True)
    assert model.sampling_defaults == {"temperature": 0.7, "top_k": 20, "top_p": 1.0}


@pytest.mark.parametrize(("name", "value"), [("min_p", 2), ("repetition_penalty", 0), ("top_p", "high")])
def test_a_default_that_no_request_could_give_stops_start_up(tmp_path, name, value):
    with pytest.raises(StartupError, match=rf"generation_config\.json.*{name}"):
        load(tmp_path, **{name: value})


def with_overrides(folder, overrides):
    source = ModelSource("tiny", write_model_folder(folder), digest="", hf_overrides=overrides)
    return load_served_model(RouterConfig(source, "tiny", workers=()))


@pytest.mark.parametrize("overrides", [{"eos_token_id": 9}, {"text_config": {"eos_token_id": [9]}}])
def test_an_overridden_end_token_replaces_those_of_every_file(tmp_path, overrides):
    assert with_overrides(tmp_path, overrides).end_token_ids == {9}


@pytest.mark.parametrize("value", ["9", 10**6, [], True])
def test_an_overridden_end_token_that_no_model_could_emit_stops_start_up(tmp_path, value):
    with pytest.raises(StartupError, match="eos_token_id"):
        with_overrides(tmp_path, {"eos_token_id": value})


def test_flags_replace_and_override_the_models_defaults(tmp_path):
    source = ModelSource(
        "tiny", write_model_folder(tmp_path, top_k=20, top_p=0.5, max_new_tokens=9), digest=""
    )
    (other := tmp_path / "other").mkdir()

    def defaults(**flags):
        return load_served_model(RouterConfig(source, "tiny", **flags)).sampling_defaults

    with pytest.raises(StartupError, match="--generation-config"):
        defaults(generation_config=str(other))
    (other / "generation_config.json").write_text('{"min_p": 0.1, "max_new_tokens": 5}')
    assert defaults(generation_config=str(other)) == {"min_p": 0.1, "max_new_tokens": 5}
    assert defaults(generation_config="vllm") == {}
    assert defaults(override_generation_config={"top_k": None, "min_p": 0.2}) == {"top_p": 0.5, "min_p": 0.2}
    with pytest.raises(StartupError, match=r"--override-generation-config.*top_p"):
        defaults(override_generation_config={"top_p": 2})
