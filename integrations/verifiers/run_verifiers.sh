#!/usr/bin/env bash
# Train on a Verifiers environment with SkyRL. The arguments are those of `skyvf train`.
#
#   run_verifiers.sh [key=value ...]
set -euo pipefail

# Edit these, or set them in the environment.
export ENV_ID="${ENV_ID:-}"          # Empty means the environment installed last.
export DATA_DIR="${DATA_DIR:-}"      # Empty means $HOME/data/$ENV_ID. A path or URL counts as its package's name.
export NUM_GPUS="${NUM_GPUS:-1}"     # On each node. Without an NVIDIA GPU, the local backend trains on one device.
export LOGGER="${LOGGER:-console}"   # console, tensorboard or wandb, or several with commas between.

here="$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")"
# shellcheck source=integrations/verifiers/project.sh
source "$here/project.sh"
exec_python -m skyrl_verifiers.cli.scripts run "$@"
