#!/usr/bin/env bash
# Install a Verifiers environment into its own virtualenv.
#
#   install_environment.sh ENV_ID [--verifiers VERSION]
set -euo pipefail

export ENV_ID="${ENV_ID:-}" # Used if no argument names one.

here="$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")"
# shellcheck source=integrations/verifiers/project.sh
source "$here/project.sh"
exec_python -m skyrl_verifiers.cli.scripts install "$@"
