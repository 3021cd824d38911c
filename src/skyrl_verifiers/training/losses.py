"""The public import path of `policy_loss`."""

from skyrl_verifiers.algorithms.losses import policy_loss

__all__ = ["policy_loss"]
