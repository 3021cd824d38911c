# shellcheck shell=bash
# Sourced by the three scripts.

# Replace this shell with the project's Python, setting the project up first if need be. The current folder stays the
# user's, so relative paths mean what they say.
exec_python() {
  local root python
  root="$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/../.." && pwd)"
  if command -v uv > /dev/null; then
    python="$(cd -- "$root" && env -u VIRTUAL_ENV uv run python -c 'import sys; print(sys.executable)' < /dev/null)" || exit 1
  elif [[ -x "$root/.venv/bin/python" ]]; then
    python="$root/.venv/bin/python"
  else
    echo "error: uv is not installed. Install it with: python3 -m pip install uv" >&2
    exit 2
  fi
  exec "$python" -P "$@"
}
