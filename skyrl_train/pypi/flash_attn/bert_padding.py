"""SkyRL's FSDP workers always import these two names, but call them only to pack sequences for flash-attn.

The package has no `__init__.py` and nothing else in it, so every library that looks for the real one finds it absent.
"""

from typing import Any, NoReturn


def _absent(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError("This runtime has no flash-attn. Set trainer.remove_microbatch_padding=false.")


pad_input = unpad_input = _absent
