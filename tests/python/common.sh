# shellcheck shell=bash
# Finds the Python for the package's tests: that of PYTHON_ENV, which scripts/test makes.

# shellcheck source=tests/support/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/../support/lib.sh"
set -o pipefail

python=${PYTHON_ENV:-$SOURCE/build/python}/bin/python
if [[ ! -x $python ]]; then
    skip "the Python package" "there is no $python; run scripts/test, or set PYTHON_ENV"
    finish
fi
if [[ -n $SANITIZE ]]; then
    skip "the Python package" "Python cannot load a library that is built with sanitizers"
    finish
fi

# Nothing may find the package in the source tree.
cd "$SCRATCH" || exit
export PYTHONPATH=$SCRATCH/site OMP_NUM_THREADS=1

# Tests have no network, so the environment's setuptools and NumPy must do.
offline=(--no-index --no-deps --no-build-isolation --no-cache-dir --disable-pip-version-check)

# pip_install WHAT
pip_install() {
    "$python" -m pip install "${offline[@]}" --target "$PYTHONPATH" "$1"
}
