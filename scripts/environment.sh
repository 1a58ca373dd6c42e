# Sourced by the other scripts. PYTHON names the interpreter; the default is python3.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

say() {
  printf '\n== %s\n' "$*" >&2
}

# new_environment FOLDER PIP_ARGUMENTS...: a fresh virtual environment at the pinned versions.
new_environment() {
  local folder=$1 python=${PYTHON:-python3}
  shift
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: shardc needs Python 3.11 or newer" >&2
    echo "hint: name one in PYTHON, as in PYTHON=python3.12" >&2
    exit 2
  fi
  "$python" -m venv --clear "$folder"
  local install=("$folder/bin/python" -m pip install -qq --no-compile --constraint "$root/constraints.txt")
  # By its exact version and first, so that pip takes a CPU build where it has been given one.
  "${install[@]}" "$(grep '^torch==' "$root/constraints.txt")"
  "${install[@]}" "$@"
  # pip would do this on one core. Some packages hold files for newer Pythons, which it passes over too.
  "$folder/bin/python" -W ignore -m compileall -qq -j 0 "$folder/lib" || true
}

# use_environment NAME [EXTRA]: put .venvs/NAME, which holds this checkout, on PATH. It is made again only
# when the dependencies have changed or the checkout has moved.
use_environment() {
  local folder=$root/.venvs/$1 wanted
  wanted=$({ echo "$root ${PYTHON:-}"; cat "$root/pyproject.toml" "$root/constraints.txt"; } | cksum)
  if [[ $(cat "$folder/made-from" 2>/dev/null) != "$wanted" ]]; then
    say "Making the environment .venvs/$1"
    new_environment "$folder" --editable "$root${2:+[$2]}"
    echo "$wanted" >"$folder/made-from"
  fi
  export PATH=$folder/bin:$PATH
}
