# Sourced from the repository's root as `. scripts/environment.sh [EXTRA]`: installs into .venv, and activates it.

if [ ! -x .venv/bin/pip ]; then
    python=
    for name in python3 python3.13 python3.12 python3.11; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            python=$name
            break
        fi
    done
    if [ -z "$python" ]; then
        echo "error: finetune needs Python 3.11 or later on PATH" >&2
        exit 2
    fi
    "$python" -m venv .venv
fi
export PATH="$PWD/.venv/bin:$PATH"

installed=".venv/installed-${1:-base}"
if ! cmp -s pyproject.toml "$installed"; then
    echo "Installing into .venv ..." >&2
    python -m pip install --quiet --disable-pip-version-check --editable ".${1:+[$1]}"
    cp pyproject.toml "$installed"
fi

# Open MPI refuses root otherwise, and containers run as root.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
