"""Name the colour of a pictured shape. Every task has the same text, and each colour is as common as any other."""

import base64
import io
import random
import re
from typing import Literal

import verifiers.v1 as vf
from PIL import Image, ImageDraw

COLOURS = {
    "red": (210, 40, 40),
    "green": (40, 160, 60),
    "blue": (40, 70, 210),
    "yellow": (235, 215, 40),
    "purple": (130, 50, 170),
    "black": (25, 25, 25),
}
QUESTION = "What colour is the shape? Answer with one word."


def draw(rng: random.Random, colour: tuple[int, int, int]) -> str:
    picture = Image.new("RGB", (96, 96), (rng.randint(215, 255),) * 3)
    circle = (rng.randint(30, 66), rng.randint(30, 66), rng.randint(18, 30))
    shade = tuple(part + rng.randint(-20, 20) for part in colour)
    ImageDraw.Draw(picture).regular_polygon(circle, rng.choice([3, 4, 5, 6, 32]), rng.randrange(360), fill=shade)
    picture.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


class ShapeData(vf.TaskData):
    answer: str


class Shape(vf.Task[ShapeData]):
    @vf.reward
    async def right_colour(self, trace: vf.Trace) -> float:
        return float(re.findall("[a-z]+", trace.last_reply.lower()) == [self.data.answer])


class ShapesConfig(vf.TasksetConfig):
    split: Literal["train", "validation"] = "train"
    shuffled: bool = False
    """Give each task the picture of another, to see what the text alone can do."""


class Shapes(vf.Taskset[Shape, ShapesConfig]):
    def load(self) -> list[Shape]:
        rng = random.Random(self.config.split)
        answers = list(COLOURS) * 16
        urls = [draw(rng, COLOURS[answer]) for answer in answers]
        if self.config.shuffled:
            rng.shuffle(urls)
        parts = ([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}] for url in urls)
        return [
            Shape(ShapeData(prompt=[vf.UserMessage(content=content)], answer=answer), self.config.task)
            for content, answer in zip(parts, answers, strict=True)
        ]


__all__ = ["Shapes"]
