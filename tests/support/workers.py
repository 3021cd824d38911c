"""SkyRL's model wrappers, in this process."""

import sys
from types import ModuleType

import torch


def import_wrappers(monkeypatch):
    """They import flash-attn, and use it only to remove padding."""
    padding = ModuleType("flash_attn.bert_padding")
    padding.pad_input = padding.unpad_input = None
    monkeypatch.setitem(sys.modules, padding.__name__, padding)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
    from skyrl.backends.skyrl_train.workers import model_wrapper

    return model_wrapper
