import open_clip
import pytest
import transformers

from sota_fast.encoders.catalog import SHORT_NAMES, OpenClipModel

TAGGED = {name: m for name, (_, _, m, _) in SHORT_NAMES.items() if isinstance(m, OpenClipModel) and not m.repository}


@pytest.mark.parametrize("model", TAGGED.values(), ids=TAGGED)
def test_each_architecture_has_the_activation_that_its_weights_were_trained_with(model):
    weights = open_clip.get_pretrained_cfg(model.architecture, model.weights)
    assert weights["hf_hub"]
    assert open_clip.get_model_config(model.architecture).get("quick_gelu", False) == weights.get("quick_gelu", False)


def test_a_failed_download_says_what_to_do(classify, colour_folder, monkeypatch):
    def refuse(**arguments):
        raise ConnectionError("no route to the hub")

    monkeypatch.setattr(open_clip.pretrained, "hf_hub_download", refuse)
    run = classify(colour_folder, "--quiet")
    assert (run.code, run.rows) == (1, None)
    for part in ("cannot load the model clip-vit-b16", "HF_HOME", "no route to the hub"):
        assert part in run.err
    assert transformers.logging.is_progress_bar_enabled()


def test_real_models_label_the_sample(classify, monkeypatch):
    monkeypatch.setattr("sota_fast.labelling.sample._DRAWINGS_PER_SHAPE", 4)
    run = classify("--vlm", "clip-vit-b32", "--vfm", "dinov2-small")
    assert run.code == 0, run.err
    assert len(run.rows) == 16
    assert sum(row["path"].startswith(row["label"]) for row in run.rows) >= 14
