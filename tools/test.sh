#!/usr/bin/env bash
# Installs jaxstream and its test tools into a virtual environment, and runs the tests.
# Arguments go to pytest. PYTHON, VENV and EXTRAS choose the interpreter, the folder and the extras.
set -euo pipefail
cd "$(dirname "$0")/.."
# Tests start many processes, and without cached bytecode each spends most of its start-up compiling its imports.
unset PYTHONDONTWRITEBYTECODE
venv=${VENV:-.venv}
[ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/pip" install --quiet --no-compile --editable ".[${EXTRAS:-test,reference,serve}]"
"$venv/bin/python" -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder "$@"
