"""The example's own code, on a tiny random model in a folder."""

import importlib
import json
import pathlib
import re

import numpy as np
import pytest
import safetensors.numpy
import tokenizers

from tests.helpers import assert_same_bits

WIDTH, WORDS = 16, ["the", "cat", "dog", "sat", "ran", "on", "a", "mat", "far", "away"]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[2] / "examples/finetune")
    return importlib.import_module("train")


@pytest.fixture
def arguments(tmp_path):
    rng, folder = np.random.default_rng(0), tmp_path / "model"
    folder.mkdir()
    shapes = {"wte.weight": (len(WORDS), WIDTH), "wpe.weight": (12, WIDTH), "h.0.attn.bias": (1,)}
    for name, shape in {
        "h.0.ln_1": (WIDTH,),
        "h.0.attn.c_attn": (WIDTH, 3 * WIDTH),
        "h.0.attn.c_proj": (WIDTH, WIDTH),
        "h.0.ln_2": (WIDTH,),
        "h.0.mlp.c_fc": (WIDTH, WIDTH),
        "h.0.mlp.c_proj": (WIDTH, WIDTH),
        "ln_f": (WIDTH,),
    }.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    shapes |= {name.replace("h.0", "h.1"): shape for name, shape in shapes.items()}
    weights = {
        f"transformer.{name}": np.float32(
            rng.normal(len(shape) == 1 and "weight" in name, 0.1, shape)
        )
        for name, shape in shapes.items()
    }
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    config = {"n_layer": 2, "n_head": 2, "n_positions": 12, "layer_norm_epsilon": 1e-5}
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "gpt2"}))
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="a")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    lines = (" ".join(np.roll(WORDS, start)[:n]) for start in range(10) for n in range(2, 11))
    (tmp_path / "text.txt").write_text("\n\n".join(lines))
    flags = ["--batches", "21", "--save-every", "7", "--learning-rate", "0.05", "--batch-size", "1"]
    flags.append("--offload")
    return [*flags, f"--model={folder}", f"--text={tmp_path}/text.txt", f"--output={tmp_path}/out"]


@pytest.mark.full  # test_checkpoints.py resumes runs, and test_examples.py trains a model
def test_it_learns_and_resumes_to_the_same_result(
    example, arguments, tmp_path, capsys, monkeypatch
):
    expected = example.main([*arguments, f"--output={tmp_path}/whole"])
    printed = capsys.readouterr().out
    before, after = map(float, re.findall(r"held-out loss \w+: ([\d.]+)", printed))
    assert after < 0.7 * before
    assert re.search(r"[\d.]+ at the peak of a step, against [\d.]+", printed)
    assert any(word in printed.partition("sample:")[2] for word in WORDS)
    assert (tmp_path / "whole/norms.png").stat().st_size > 5000

    logs = []
    monkeypatch.setattr(example, "save_plot", lambda log, path: logs.append(log))

    class Interrupted(example.tqdm):
        def __iter__(self):
            yield from self.iterable[:10]  # the last checkpoint is then inside a window
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(example, "tqdm", Interrupted)
        example.main(arguments)
    assert_same_bits(example.main(arguments), expected)
    assert "resuming after micro-batch 7" in capsys.readouterr().out
    assert [entry["adamw/count"] for entry in logs[0]] == list(range(1, 12))
    with pytest.raises(SystemExit, match="other settings"):
        example.main([*arguments, "--batches=22"])


@pytest.mark.parametrize(
    "text, message", [(b" \n\n", "is empty"), (b"the cat", "too short"), (b"\xff", "UTF-8")]
)
def test_a_bad_text_gets_a_plain_message(example, arguments, tmp_path, text, message):
    (tmp_path / "text.txt").write_bytes(text)
    with pytest.raises(SystemExit, match=message):
        example.main(arguments)


def test_a_missing_model_gets_a_plain_message(example, arguments, tmp_path, monkeypatch):
    def unreachable(*args, **kwargs):
        raise ConnectionError("no route\nand a long story")

    monkeypatch.setattr(example.gpt2.huggingface_hub, "snapshot_download", unreachable)
    with pytest.raises(SystemExit, match=r"typo is not a folder.*no route$"):
        example.main([*arguments, "--model=typo"])
    (tmp_path / "model/model.safetensors").unlink()
    with pytest.raises(SystemExit, match=r"has no model\.safetensors"):
        example.main(arguments)


@pytest.mark.parametrize(
    "change",
    [
        {"activation_function": "relu"},
        {"tie_word_embeddings": False},
        {"scale_attn_by_inverse_layer_idx": True},
    ],
)
def test_another_architecture_is_refused(example, arguments, tmp_path, change):
    file = tmp_path / "model/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(SystemExit, match=next(iter(change))):
        example.gpt2.load(tmp_path / "model", np.float32)
