# shellcheck shell=bash
# Makes the Python environment of the tests and of lint. Source conda.sh and packages.sh first.

export PYTHON_ENV=${PYTHON_ENV:-$SOURCE/build/python${PYTORCH:+-$PYTORCH}}

# PYTORCH is a release that conda-forge has, or "newest" for PyPI's. That build brings gigabytes of
# CUDA along, so without micromamba there is no PyTorch unless it is asked for. mpi4py comes from
# PyPI in any case: that build takes the system's MPI, while conda-forge's brings its own.
install_python() {
    if [[ -x $PYTHON_ENV/bin/python ]]; then
        :
    elif [[ ${PYTORCH:-} != newest ]] && command -v micromamba >/dev/null; then
        conda_install "$PYTHON_ENV" python "pytorch-cpu=${PYTORCH:-2.14}" scikit-learn pip || return
    else
        install_packages python3-venv python3-dev && python3 -m venv "$PYTHON_ENV" || return
    fi
    [[ ${PYTORCH:-} != newest ]] || pip_install --upgrade --no-compile torch scikit-learn || return
    pip_install 'numpy>=2.1' 'mpi4py>=4.1' 'pytest>=9' 'setuptools>=70.1' expecttest gymnasium
}

# pip_install REQUIREMENT...: needs no network if they are met.
pip_install() {
    PIP_ROOT_USER_ACTION=ignore "$PYTHON_ENV/bin/python" -m pip install --quiet \
        --disable-pip-version-check "$@"
}
