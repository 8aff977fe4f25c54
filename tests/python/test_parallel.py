"""Models across ranks, with gloo on the loopback interface, against the logits of one rank."""

import json
import multiprocessing
import os
import shutil
import traceback

import pytest
import torch
import torch.distributed as dist

import octad
import stored_models
from octad.cli import main
from stored_models import assert_like, logits


def _run_rank(rank, ranks, folder, work):
    # OpenMP's threads do not survive the fork.
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    try:
        result = work()
    except Exception:
        result = traceback.format_exc()
    torch.save(result, folder / f"{rank}.pt")
    dist.destroy_process_group()


def on_ranks(ranks, tmp_path, work):
    """Each rank's result of `work`, or the text of its exception. Forked, since importing transformers takes long."""
    folder = tmp_path / f"{ranks}-ranks"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=_run_rank, args=(rank, ranks, folder, work), daemon=True) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(ranks)]


def check_ranks(tmp_path, ranks, folder, expected, parallel="tensor", **options):
    def work():
        model = octad.load(folder, device="cpu", parallel=parallel, **options)
        tokens = model.generate(stored_models.ids()[:1], max_new_tokens=3, do_sample=False)
        return logits(model), tokens, sum(tensor.nbytes for tensor in model.state_dict().values())

    whole = octad.load(folder, device="cpu", **options)
    tokens = whole.generate(stored_models.ids()[:1], max_new_tokens=3, do_sample=False)
    results = on_ranks(ranks, tmp_path, work)
    for result in results:
        assert not isinstance(result, str), result
        assert_like(result[0], logits(whole) if expected is None else expected)
        assert torch.equal(result[0], results[0][0])
        assert torch.equal(result[1], tokens)
        assert result[2] < sum(tensor.nbytes for tensor in whole.state_dict().values())


# Three ranks leave one with only padding for heads, and four repeat each KV head.
@pytest.mark.parametrize(
    ("architecture", "case", "ranks"),
    [
        ("llama", "fp8-block", 2),
        ("llama", "gptq-3", 3),
        ("llama", "gptq-act-order", 2),
        ("llama", "awq", 4),
        ("qwen3", "fp8-static", 3),
        ("olmo2", "ct-nvfp4", 2),
        ("gemma2", "ct-int4", 2),
    ],
)
def test_dense_checkpoints(tmp_path, architecture, case, ranks):
    folder, twin = stored_models.save(tmp_path, architecture, case)
    check_ranks(tmp_path, ranks, folder, logits(twin))


@pytest.mark.parametrize(("scheme", "ranks"), [(None, 3), ("int4", 2), ("fp8", 3)])
def test_a_float_checkpoint_with_one_kv_head(tmp_path, scheme, ranks):
    stored_models.float_model("llama", num_key_value_heads=1).save_pretrained(tmp_path / "model")
    check_ranks(tmp_path, ranks, tmp_path / "model", None, scheme=scheme)


@pytest.mark.parametrize(
    ("architecture", "case", "parallel", "ranks"),
    [
        ("qwen3_moe", "fp8-block", "tensor", 2),
        ("qwen3_moe", "awq", "expert", 3),
        ("mixtral", "gptq-act-order", "tensor", 3),
        ("deepseek_v3", "fp8-block", "expert", 2),
        ("gpt_oss", "ct-mxfp4", "tensor", 2),
        ("gpt_oss", "ct-mxfp4", "expert", 3),
    ],
)
def test_mixtures_of_experts(tmp_path, architecture, case, parallel, ranks):
    folder, twin = stored_models.save(tmp_path, architecture, case)
    check_ranks(tmp_path, ranks, folder, logits(twin), parallel)


@pytest.mark.parametrize(("scheme", "ranks"), [(None, 2), ("int4", 3)])
def test_a_float_mixture_of_experts(tmp_path, scheme, ranks):
    stored_models.float_model("qwen3_moe").save_pretrained(tmp_path / "model")
    check_ranks(tmp_path, ranks, tmp_path / "model", None, "expert", scheme=scheme)


def test_a_quantized_head_and_an_adapter(tmp_path):
    pytest.importorskip("peft")
    folder, twin = stored_models.save(tmp_path, "llama", "gptq", also=("lm_head",), vocab_size=96)
    layers = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj", "lm_head"]
    expected = stored_models.save_adapter(twin, tmp_path / "adapter", target_modules=layers)
    check_ranks(tmp_path, 3, folder, expected, adapter=tmp_path / "adapter")


def test_a_share_is_not_saved(tmp_path):
    folder, _ = stored_models.save(tmp_path, "llama", "gptq")
    results = on_ranks(
        2, tmp_path, lambda: octad.load(folder, device="cpu", parallel="tensor").save_pretrained(tmp_path / "saved")
    )
    assert all("got one rank's share" in result for result in results)


def test_a_model_that_cannot_be_cut_is_refused(tiny_gpt2, tmp_path):
    results = on_ranks(2, tmp_path, lambda: octad.load(tiny_gpt2, device="cpu", parallel="tensor"))
    assert all("attention or MLP can be cut, got GPT2LMHeadModel" in result for result in results)


@pytest.mark.parametrize(("parallel", "message"), [("tensor", "that torchrun started"), ("data", "tensor or expert")])
def test_parallelism_needs_ranks_and_a_known_kind(tiny_llama, parallel, message):
    with pytest.raises(ValueError, match=message):
        octad.load(tiny_llama, device="cpu", parallel=parallel)


@pytest.mark.slow
def test_generate_under_torchrun(python, capsys, tiny_llama):
    arguments = ["generate", str(tiny_llama), "[bold] [/]", "--scheme", "int4", "--device", "cpu", "--json"]
    arguments += ["--max-tokens", "3"]
    assert main(arguments) == 0
    whole = json.loads(capsys.readouterr().out)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    process = python(*torchrun, "-m", "octad", *arguments, GLOO_SOCKET_IFNAME="lo")
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout)
    assert (report["text"], report["ranks"]) == (whole["text"], 2)
