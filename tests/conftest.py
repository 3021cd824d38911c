import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings
from support.bytecode import SharedBytecode

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCENARIOS = Path(__file__).parent / "envs" / "scenarios"

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["PRIME_API_BASE_URL"] = "no-hub"  # No address, so that a test without a Hub of its own asks none.
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # So that backend=auto means local on every machine.
for name in ("ENV_ID", "DATA_DIR", "NUM_GPUS", "LOGGER", "RAY_ADDRESS", "SKYVF_RUNTIME"):
    os.environ.pop(name, None)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Torch and SkyRL make a million objects that never die. The garbage collector need not visit them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """The longest files go first, so that the processes that share them out finish together."""
    items.sort(key=lambda item: item.path.name not in ("test_gpu_launcher.py", "test_scripts.py", "test_train.py"))


@pytest.fixture(scope="session", autouse=True)
def shared_store(tmp_path_factory):
    """No test touches the user's own store."""
    os.environ["SKYVF_HOME"] = str(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="session", autouse=True)
def shared_bytecode(tmp_path_factory):
    """It is kept beside pytest's numbered folders, so it serves every process and the next session too."""
    from skyrl_verifiers.environments import virtualenv

    own = tmp_path_factory.getbasetemp()
    root = next((folder for folder in own.parents if folder.name.startswith("pytest-of-")), own)
    bytecode, sync = SharedBytecode(root / "skyvf-bytecode"), virtualenv.sync

    def sync_and_lend(build):
        sync(build)
        bytecode.lend(build)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(virtualenv, "sync", sync_and_lend)
        yield bytecode


@pytest.fixture(autouse=True)
def keep_bytecode(shared_bytecode):
    yield
    shared_bytecode.take_back()


@pytest.fixture
def empty_store(tmp_path, monkeypatch):
    monkeypatch.setenv("SKYVF_HOME", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home and current folder. Downloads and tools stay where they were."""
    real = Path.home()
    cache = Path(os.environ.get("XDG_CACHE_HOME", real / ".cache"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    monkeypatch.setenv("XDG_CONFIG_HOME", os.environ.get("XDG_CONFIG_HOME", str(real / ".config")))
    monkeypatch.setenv("PYENV_ROOT", os.environ.get("PYENV_ROOT", str(real / ".pyenv")))
    folder = tmp_path / "home"
    folder.mkdir()
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture(scope="session")
def scenarios(shared_store):
    from skyrl_verifiers.environments.install import install
    from skyrl_verifiers.environments.store import Store
    from skyrl_verifiers.reporter import Reporter

    return install(Store(), str(SCENARIOS), Reporter())


@pytest.fixture(scope="session")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, tokenizer):
    """The folder of a small random Llama with a real tokenizer."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
        initializer_range=0.2,
        eos_token_id=tokenizer.eos_token_id,
    )
    folder = tmp_path_factory.mktemp("tiny-model")
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def skyvf(capfd):
    """Run the command in this process, and return its status and what it printed."""
    from subprocess import CompletedProcess

    from skyrl_verifiers.cli.main import main

    def run(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        return CompletedProcess(arguments, status, *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def nosy(shared_store, tmp_path_factory):
    from support.packages import ROOT, write_package

    from skyrl_verifiers.environments.install import install
    from skyrl_verifiers.environments.store import Store
    from skyrl_verifiers.reporter import Reporter

    source = (ROOT / "tests/envs/nosy.py").read_text()
    folder = write_package(tmp_path_factory.mktemp("nosy"), "nosy", source, ["verifiers==0.3.1"])
    return install(Store(), str(folder), Reporter())
