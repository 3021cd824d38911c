"""Which of the user's variables a worker gets: those that it needs, that its code or arguments name, and grants."""

import json
import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from skyrl_verifiers.config.table import python_files, reward_paths
from skyrl_verifiers.environments.access import environment_folders
from skyrl_verifiers.environments.environment import Environment, source_files
from skyrl_verifiers.worker.keys import key_variables

ALLOW_VARIABLES = "SKYVF_ALLOW_VARIABLES"
# The paths in these are opened for reading too.
PATH_VARIABLES = (
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "PIP_CERT"),
    *("GIT_SSL_CAINFO", "NLTK_DATA"),
)
NEEDED = (
    *PATH_VARIABLES,
    *("PATH", "LD_LIBRARY_PATH", "USER", "LOGNAME", "LANG", "LANGUAGE", "LC_*", "TZ", "TERM", "NO_COLOR"),
    *("PYTHONUNBUFFERED", "PYTHONUTF8", "PYTHONIOENCODING", "PYTHONWARNINGS", "PYTHONFAULTHANDLER"),
    *("*_NUM_THREADS", "OPENBLAS_*", "CUDA_VISIBLE_DEVICES", "TOKENIZERS_PARALLELISM", "TQDM_DISABLE", "DO_NOT_TRACK"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy"),
    *("HF_ENDPOINT", "HF_*_OFFLINE", "HF_HUB_*_TIMEOUT", "HF_HUB_DISABLE_*", "TRANSFORMERS_OFFLINE"),
    # Verifiers installs a harness's script with uv.
    *("UV_INDEX", "UV_*_INDEX", "UV_*INDEX_URL", "UV_NATIVE_TLS", "UV_SYSTEM_CERTS", "UV_OFFLINE", "PIP_*INDEX_URL"),
)
# A client library reads its variables itself, so code that uses the client names them.
CLIENTS = {
    r"OpenAI|openai|JudgeRubric": "OPENAI_*",
    r"Anthropic|anthropic": "ANTHROPIC_*",
    r"\bJudge|Judge\b|\"judges\"|prime_sandboxes|SandboxEnv|SandboxMixin|PythonEnv|CliAgentEnv|\"prime\"": "PRIME_*",
    r"import modal|\"modal\"": "MODAL_*",
    r"\be2b": "E2B_*",
    r"\"docker\"": "DOCKER_HOST",
}
# Each would let a worker run code outside its confinement.
NEVER = ("RAY_AUTH_*", "SKYVF_ENGINE_KEY")
CODE_SUFFIXES = (".py", ".sh", ".toml", ".yaml", ".yml")
LARGEST_CODE_FILE = 1 << 18


def passed_variables(environment: Environment, args: dict[str, Any]) -> dict[str, str]:
    text = code_and_arguments(environment, args)
    named = {*re.findall(r"\b[A-Z]\w+", text), *re.findall(r"(?:environ|getenv)\W+(?:get\W+)?(\w+)", text)}
    named |= set(key_variables(args))
    patterns = [*NEEDED, *granted_variables(), *(names for use, names in CLIENTS.items() if re.search(use, text))]
    return {
        name: value
        for name, value in os.environ.items()
        if (name in named or _matches(name, patterns)) and not _matches(name, NEVER)
    }


def code_and_arguments(environment: Environment, args: dict[str, Any]) -> str:
    rewards = [file for path in reward_paths(environment.id, args) for file in python_files(path)]
    files = [*_code_files(environment), *rewards]
    return "\n".join([json.dumps(args), *(file.read_text(errors="replace") for file in files)])


def all_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _matches(name, NEVER)}


def granted_variables() -> list[str]:
    return re.findall(r"[\w*]+", os.environ.get(ALLOW_VARIABLES, ""))


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _code_files(environment: Environment) -> list[Path]:
    files: Iterable[Path]
    if environment.kind == "bundled" or environment.build is None:
        files = source_files(environment.folder) if environment.folder else ()
    else:
        packages = [str(folder) for folder in environment.build.glob("venv/lib/*/site-packages")]
        installed = distributions(name=environment.name, path=packages)
        files = [Path(str(file.locate())) for one in installed for file in one.files or ()]
        files += [file for folder in environment_folders(environment) for file in source_files(folder)]
    code = (file for file in files if file.suffix in CODE_SUFFIXES and file.is_file())
    return [file for file in code if file.stat().st_size <= LARGEST_CODE_FILE]
