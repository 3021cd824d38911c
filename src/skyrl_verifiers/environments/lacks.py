"""Tell from an environment's error that it lacks something which no Verifiers release would supply."""

import re
from collections.abc import Iterable
from pathlib import Path

# These are about a name in the code, even one like `api_key`, or quote whatever a process last printed.
OF_THE_CODE = re.compile(r"(The reward .* raised )?(Attribute|Import|ModuleNotFound|Name|Type)Error|Its process ended")
OF_PARSING = r"JSONDecodeError|ArrowInvalid|ParserError|Bad(Zip|Gzip)File|UnpicklingError|DatasetGenerationError"
NO_NETWORK = (
    r"Connect(?:ion)?(?:Error|Timeout|Refused)|(?:URL|HTTP|HTTPStatus|Proxy|SSL|gai)Error|Could not resolve host"
    r"|Command '\[?'?(?:git|curl|wget)\b"
)
# The first that matches says what is missing, and how to supply it. A group fills the sentence's gap.
LACKS = {
    r"with no key\. Export (\w+)": "It needs a key: export {}.",
    r"cannot start '([^']+)'|sh: (?:line )?(?:\d+: )?([\w+-]+): (?:command )?not found": (
        "It needs the program {}: install that, and put it on your PATH."
    ),
    r"DockerException|connect to (?:the )?Docker": (
        "It needs Docker: start that, and add its socket to the variable SKYVF_ALLOW_WRITE, which gives root access."
    ),
    r"Read-only file system(?!: )": (
        "It writes to a folder that it was not given: add that to the variable SKYVF_ALLOW_WRITE."
    ),
    r"NoSuchDriverException": "It needs a browser and Selenium's driver for it: put both on your PATH.",
    r"GatedRepo|gated (?:dataset|repo)": "It needs gated data from Hugging Face: ask for access there.",
    r"Couldn't reach '([^']+)' on the Hub|Dataset '([^']+)' doesn't exist"
    r"|huggingface\.co/(?:api/)?datasets/([\w.-]+/[\w.-]+)": (
        "It cannot download the dataset {}: check that the name exists and that this machine can reach huggingface.co."
    ),
    r"DatasetNotFound|EntryNotFound|RepositoryNotFound|HfHubHTTP|OfflineMode|Couldn't reach"
    r"|Couldn't find (?:any data|a dataset|file)": (
        "It cannot download its data: check that this machine can reach huggingface.co, and that HF_HUB_OFFLINE is off."
    ),
    r"(?s)LookupError.*nltk": "It needs NLTK's data: let it download that, or set NLTK_DATA to a folder that has it.",
    r"\b((?:OPENAI|OPENROUTER|ANTHROPIC|JUDGE)_API_KEY)\b": (
        "It needs a model's key: export {}, or choose another judge with judge.base_url or judge.model."
    ),
    r"\b([A-Z][A-Z0-9_]*_(?:KEY|TOKEN))\b": "It needs a key: export {}.",
    r"(?i:api[ _-]?key|credential)|AuthenticationError": "It needs a key: export the one that its README names.",
    rf"(?s)^(?=.*(?:{NO_NETWORK})).*?(?:https?://(?:[^/@\s]*@)?|host=')([\w.-]*\w)": (
        "It cannot reach {}: check that address, this machine's network, and any proxy."
    ),
    NO_NETWORK: "It cannot reach a server that it needs: check this machine's network, and any proxy.",
}


def unfetched_file(error: str, files: Iterable[Path]) -> str | None:
    """One sentence, if a file could not be parsed and the environment has one that Git LFS never fetched."""
    if not re.search(OF_PARSING, error):
        return None
    small = (file for file in files if file.stat().st_size < 1024)
    pointer = next((file for file in small if file.read_bytes().startswith(b"version https://git-lfs")), None)
    return f"Its file {pointer.name} is only a pointer of Git LFS: run `git lfs pull` there." if pointer else None


def lack_in(error: str) -> str | None:
    """One sentence with the cause and the fix."""
    if OF_THE_CODE.match(error):
        return None
    for pattern, sentence in LACKS.items():
        if found := re.search(pattern, error):
            return sentence.format(next(filter(None, found.groups()), ""))
    return None
