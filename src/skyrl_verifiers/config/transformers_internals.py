"""Every private name of transformers that we rely on."""

from transformers import PreTrainedModel


def takes_flash_attn(model_class: type[PreTrainedModel]) -> bool:
    """gpt-oss, for one, asks for a later flash-attn than the second, which SkyRL uses."""
    kinds = getattr(model_class, "_compatible_flash_implementations", None)
    return model_class._supports_flash_attn and (kinds is None or "flash_attention_2" in kinds)


def attends_by_position(model_class: type[PreTrainedModel]) -> bool:
    """Whether attention, told of each token's position, is all that carries anything from one token to another."""
    return model_class.is_backend_compatible() and not model_class._is_stateful
