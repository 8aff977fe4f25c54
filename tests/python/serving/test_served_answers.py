"""A whole engine in processes of its own answers as transformers does with the dequantized weights."""

import json
import os
import subprocess
import sys

import generate
import pytest
import torch
from safetensors.torch import save_file


def assert_same_answer(answer, saved, folder):
    import transformers

    config = json.loads((saved.folder / "config.json").read_text())
    del config["quantization_config"]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(saved.floats, folder / "model.safetensors", {"format": "pt"})
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    tokens, logprobs = (torch.tensor(column) for column in zip(*answer, strict=True))
    assert len(tokens) == generate.NEW_TOKENS
    with torch.no_grad():
        logits = model(torch.cat([torch.tensor(generate.PROMPT), tokens[:-1]])[None]).logits[0, -len(tokens) :]
    exact = logits.log_softmax(-1)
    # The engine works in bfloat16, whose steps are 1/32 between the logits 4 and 8.
    torch.testing.assert_close(logprobs, exact.gather(1, tokens[:, None])[:, 0], rtol=0, atol=0.1)
    torch.testing.assert_close(logprobs, exact.amax(-1), rtol=0, atol=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "ranks"), [("fp8-block", 1), ("gptq-act-order", 2)])
def test_answers_before_and_after_an_update(engine, checkpoint, tmp_path, kind, ranks):
    if not engine.can_generate:
        pytest.skip("this build of vLLM has no kernels for a CPU")
    if engine.name == "sglang" and ranks > 1:
        pytest.skip("SGLang pads a model for ranks on a CPU, which its loaders follow only with its CPU kernels")
    models = [checkpoint(kind, seed=seed, model_type="qwen3_moe") for seed in (0, 1)]
    arguments = (engine.name, str(ranks), *(str(saved.folder) for saved in models))
    # With the first, vLLM traces the model as it does by default, but leaves the graph uncompiled.
    environment = os.environ | {"VLLM_CPU_CI_ENV": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    command = [sys.executable, generate.__file__, *arguments]
    result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, (result.stdout + result.stderr)[-5000:]
    assert "[octad] model.layers.*.mlp.experts: weights" in result.stdout + result.stderr
    answers = json.loads(result.stdout.partition("answers:")[2].splitlines()[0])
    for index, (answer, saved) in enumerate(zip(answers, models, strict=True)):
        assert_same_answer(answer, saved, tmp_path / str(index))
