"""A classic environment whose dataset has a column of images, and whose observation is one of them."""

import base64
import io

import verifiers as vf
from datasets import Dataset
from PIL import Image


def shown(picture):
    picture.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return [
        {
            "role": "user",
            "content": [{"type": "text", "text": "Look:"}, {"type": "image_url", "image_url": {"url": url}}],
        }
    ]


class Slides(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **kwargs):
        return shown(state["input"]["slide"])


def length(completion, **kwargs):
    return len(completion[-1]["content"]) / 10


def load_environment():
    pictures = [Image.new("RGB", (64, 32), (shade, 0, 0)) for shade in range(12)]
    rows = Dataset.from_dict({"prompt": list(map(shown, pictures)), "slide": [Image.new("RGB", (32, 32), "blue")] * 12})
    return Slides(dataset=rows, rubric=vf.Rubric(funcs=[length]), max_turns=2)
