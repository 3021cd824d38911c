"""One episode: replies in, observations and rewards out. It knows nothing of models."""

import re
from collections import Counter
from dataclasses import dataclass

from wordle.config import WordleConfig
from wordle.lexicon import GREEN, GREY, YELLOW, Clues, guesses, ignored_clues, marks

LETTER_FOUND, PLACE_FOUND, SOLVED, TURN_SAVED = 0.05, 0.05, 1.0, 0.1
# Some chat templates open the think block themselves, so only its end is looked for.
ANSWER_AFTER_THOUGHT = re.compile(r"</think>\s*<answer>")
ANSWER = re.compile("<answer>")
# Some servers drop an empty think block, so a model that imitates the baselines must not learn one.
THOUGHT = "I have a plan."


@dataclass(frozen=True)
class Turn:
    reward: float
    feedback: str
    valid: bool = False
    effective: bool = False
    """Whether it won, or tried a letter in a new place."""


class Game:
    def __init__(self, config: WordleConfig, secret: str) -> None:
        self.config, self._secret = config, secret
        self.turns: list[Turn] = []
        self.clues: Clues = ()
        """Each valid guess with its marks: all that a player knows."""

    @property
    def solved(self) -> bool:
        return bool(self.clues) and self.clues[-1][0] == self._secret

    @property
    def turns_left(self) -> int:
        return self.config.max_turns - len(self.turns)

    @property
    def over(self) -> bool:
        return self.solved or not self.turns_left

    def message(self) -> str:
        """What the player is told before its next turn."""
        news = self.turns[-1].feedback if self.turns else _rules(self.config)
        example = write_reply(self.config, "your guess", "your reasoning")
        return f"{news}\nGuesses left: {self.turns_left}\nReply in the form {example}"

    def play(self, reply: str) -> None:
        guess, length, slip = read_reply(self.config, reply), self.config.word_length, abs(self.config.clue_penalty)
        # No guess can ignore more clues than this, so a faulty reply is never the cheaper one.
        penalty = -abs(self.config.format_penalty) - 2 * length * slip
        if guess is None:
            self.turns.append(Turn(penalty, f"That reply held no guess of {length} letters in the right form."))
        elif self.config.only_real_words and guess not in guesses(length):
            self.turns.append(Turn(penalty, f"{guess.upper()} is not in the dictionary."))
        else:
            tried = {item for word, _ in self.clues for item in enumerate(word)}
            before, cost = self._progress(), slip * ignored_clues(guess, self.clues)
            self.clues += ((guess, marks(guess, self._secret)),)
            reward = self._progress() - before - cost + self.solved * (SOLVED + TURN_SAVED * (self.turns_left - 1))
            feedback = _feedback(self.config, *self.clues[-1])
            self.turns.append(Turn(reward, feedback, True, self.solved or not tried.issuperset(enumerate(guess))))

    def _progress(self) -> float:
        """What all guesses so far have found. Finding a thing twice pays once."""
        letters: Counter[str] = Counter()
        for guess, _ in self.clues:
            letters |= Counter(guess) & Counter(self._secret)
        places = {place for _, clue in self.clues for place, mark in enumerate(clue) if mark == GREEN}
        return LETTER_FOUND * letters.total() + PLACE_FOUND * len(places)

    def turn_rewards(self) -> list[float]:
        return [round(turn.reward, 9) for turn in self.turns]

    def reward(self) -> float:
        # Rounded, so that equal results are equal numbers.
        return round(sum(self.turn_rewards()), 9)

    def metrics(self) -> dict[str, float]:
        count = max(1, len(self.turns))
        return {
            "success": float(self.solved),
            "num_actions": float(len(self.clues)),
            "action_is_valid": sum(turn.valid for turn in self.turns) / count,
            "action_is_effective": sum(turn.effective for turn in self.turns) / count,
        }


def _rules(config: WordleConfig) -> str:
    green, yellow, grey = (mark.lower() if config.feedback == "pairs" else mark for mark in (GREEN, YELLOW, GREY))
    return (
        f"Find the secret English word of {config.word_length} letters. Each letter of a guess gets a mark: {green} if "
        f"it is in the right place, {yellow} if the word has it in another place, and {grey} if the word has no more "
        f"of that letter.{' Make each guess agree with the marks so far.' if config.clue_penalty else ''}"
    )


def _feedback(config: WordleConfig, guess: str, clue: str) -> str:
    if config.feedback == "pairs":
        return " ".join(["Marks:", *(letter.upper() + mark.lower() for letter, mark in zip(guess, clue, strict=True))])
    return f"{' '.join(guess.upper())}\n{' '.join(clue)}"


def write_reply(config: WordleConfig, guess: str, thought: str = THOUGHT) -> str:
    return f"{f'<think>{thought}</think>' if config.enable_think else ''}<answer>{guess}</answer>"


def read_reply(config: WordleConfig, reply: str) -> str | None:
    """The first answer. It may be in capitals and spaced out, as the feedback shows a guess."""
    opening = (ANSWER_AFTER_THOUGHT if config.enable_think else ANSWER).search(reply)
    answer, closed, _ = reply[opening.end() :].partition("</answer>") if opening else ("", "", "")
    guess = "".join(answer.split())
    return (
        guess.lower() if closed and len(guess) == config.word_length and guess.isascii() and guess.isalpha() else None
    )
