# Sourced by the other scripts: makes the virtual environment, and installs into it when needed.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
unset PYTHONDONTWRITEBYTECODE # only what is imported gets compiled, and that once

# use_environment DIRECTORY EXTRAS. PYTHON picks the interpreter.
use_environment() {
    local venv=$root/$1 extras=$2 python=${PYTHON:-python3} wanted
    wanted="$root $extras $(cksum <"$root/pyproject.toml")"
    if [[ $(cat "$venv/installed" 2>/dev/null) != "$wanted" ]]; then
        require_python
        echo "Installing gpumond$extras into $venv" >&2
        "$python" -m venv "$venv"
        "$venv/bin/python" -m pip install --quiet --no-compile --editable "$root$extras" >&2
        echo "$wanted" >"$venv/installed"
    fi
    PATH=$venv/bin:$PATH
}

require_python() {
    if ! "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
        echo "gpumond needs Python 3.10 or later. Name one in PYTHON." >&2
        exit 1
    fi
    "${PYTHON:-python3}" -c 'import ensurepip' 2>/dev/null || install_from_debian python3-venv
}

install_from_debian() {
    if [[ $EUID != 0 ]] || ! command -v apt-get >/dev/null; then
        echo "Please install $* first, as with: sudo apt-get install $*" >&2
        exit 1
    fi
    apt-get update -qq >&2
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$@" >&2
}
