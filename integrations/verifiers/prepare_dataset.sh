#!/usr/bin/env bash
# Export an environment's tasks to train.parquet and validation.parquet.
#
#   prepare_dataset.sh [ENV_ID] [--output_dir DIR] [--num_train N] [--num_eval N] [--env-args JSON] ...
set -euo pipefail

# Edit these, or set them in the environment.
export ENV_ID="${ENV_ID:-}"     # Empty means the environment installed last.
export DATA_DIR="${DATA_DIR:-}" # Empty means $HOME/data/$ENV_ID. A path or URL counts as its package's name.

here="$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")"
# shellcheck source=integrations/verifiers/project.sh
source "$here/project.sh"
exec_python -m skyrl_verifiers.cli.scripts prepare "$@"
