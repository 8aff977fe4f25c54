"""The real SGLang and vLLM, with the plugin switched on as a user would. `scripts/test-engine` installs them."""

import importlib
import importlib.util
import logging
import os

import pytest
import served_models

# Nothing leaves this machine.
ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
}

_started = {}


def _start(name, tmp_path_factory):
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"{name} is not installed: see scripts/test-engine")
    if name not in _started:
        folder = tmp_path_factory.mktemp(name)
        os.environ.update(ENVIRONMENT, VLLM_CACHE_ROOT=str(folder), **{f"OCTAD_{name.upper()}": "1"})
        _started[name] = importlib.import_module(f"in_{name}").Harness(folder)
    return _started[name]


@pytest.fixture(scope="session", params=["sglang", "vllm"])
def engine(request, tmp_path_factory):
    return _start(request.param, tmp_path_factory)


@pytest.fixture(scope="session")
def sglang(tmp_path_factory):
    return _start("sglang", tmp_path_factory)


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    return _start("vllm", tmp_path_factory)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Writes a small model in one of `served_models.KINDS`, once."""
    made = {}

    def get(kind, seed=0, **options):
        key = kind, seed, repr(options)
        if key not in made:
            made[key] = served_models.save(tmp_path_factory.mktemp("model"), kind, seed=seed, **options)
        return made[key]

    return get


@pytest.fixture
def log(caplog):
    """What the plugin says, as if it had said nothing before."""
    logger = logging.getLogger("octad.plugins")
    for harness in _started.values():
        harness.plugin._said.clear()
        harness.plugin.has_left_layers = False
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
