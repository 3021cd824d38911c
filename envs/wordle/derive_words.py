"""Make the word lists from SCOWL 2020.12.07, by Kevin Atkinson: `apt-get install scowl && python derive_words.py`.

An argument names another root than /usr/share. SCOWL's terms ask that its notices go with the words, so they are copied
too.
"""

import re
import shutil
import sys
from pathlib import Path

# SCOWL ranks words by size: 35 is a small dictionary, and 70 a large one.
SECRET_SIZE, GUESS_SIZE = 35, 70
LENGTHS = (4, 5)
# They may be guessed, but no model is paid for saying them.
OFFENSIVE = {
    *("anal", "anus", "cock", "crap", "cums", "damn", "orgy", "puss", "rape", "slut"),
    *("bitch", "chink", "fagot", "gypsy", "lynch", "penis", "prick"),
    *("pussy", "queer", "raped", "sissy", "slave", "whore"),
}


def words_up_to(size: int, lists: Path) -> set[str]:
    files = [file for kind in ("english", "american") for file in lists.glob(f"{kind}-words.*")]
    if not files:
        sys.exit(f"There are no word lists in {lists}. Install the package scowl.")
    texts = (file.read_text(encoding="latin-1") for file in files if int(file.suffix[1:]) <= size)
    return {word for text in texts for word in text.split() if re.fullmatch("[a-z]+", word)}


def main(share: Path) -> None:
    everything, common = (words_up_to(size, share / "dict/scowl") for size in (GUESS_SIZE, SECRET_SIZE))

    def is_plural(word: str) -> bool:
        stems = {word[:-1], word.removesuffix("es"), re.sub("ies$", "y", word)} - {word}
        return word.endswith("s") and not word.endswith("ss") and bool(stems & everything)

    guesses = {word for word in everything if len(word) in LENGTHS}
    secrets = {word for word in (guesses & common) - OFFENSIVE if not is_plural(word)}
    folder = Path(__file__).parent / "wordle" / "words"
    folder.mkdir(exist_ok=True)
    for name, words in (("secrets", secrets), ("other_guesses", guesses - secrets)):
        (folder / f"{name}.txt").write_text("".join(f"{word}\n" for word in sorted(words)))
    shutil.copyfile(share / "doc/scowl/copyright", folder / "NOTICE.txt")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "/usr/share"))
