# shellcheck shell=bash
# Sourced by the three scripts.

# Replace this shell with the project's Python, setting the project up first if need be. The current folder stays the
# user's, so relative paths mean what they say.
exec_python() {
  local root python options=()
  root="$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/../.." && pwd)"
  [[ -d "$root/.venv" ]] && options=(--quiet) # Only the first set-up is long enough to need watching.
  if (cd -- "$root" && uv --version) > /dev/null 2>&1; then
    python="$(cd -- "$root" && env -u VIRTUAL_ENV uv run ${options[@]+"${options[@]}"} \
      python -c 'import sys; print(sys.executable)' < /dev/null)" || exit 1
  elif [[ -x "$root/.venv/bin/python" ]]; then
    python="$root/.venv/bin/python"
  else
    echo "error: uv is not installed. Install it with: python3 -m pip install uv" >&2
    exit 2
  fi
  exec "$python" -P "$@"
}
