# shellcheck shell=bash
# Installs from conda-forge what Debian lacks. SOURCE is the source tree.

NEW_STACK=${NEW_STACK:-$SOURCE/build/conda}
# shellcheck disable=SC2034
NEW_STACK_OPTIONS=(--with-mpi="$NEW_STACK" --with-ucx="$NEW_STACK" --with-hwloc="$NEW_STACK")

MPICH_STACK=${MPICH_STACK:-$SOURCE/build/conda-mpich}
# shellcheck disable=SC2034
MPICH_STACK_OPTIONS=(--with-mpi="$MPICH_STACK" --with-ucx="$MPICH_STACK" --with-hwloc="$MPICH_STACK")

# conda_install PREFIX PROGRAM PACKAGE...: does nothing if PREFIX has PROGRAM.
conda_install() {
    [[ ! -x $1/bin/$2 ]] || return 0
    if ! command -v micromamba >/dev/null; then
        echo "Install micromamba, or put ${*:3} in $1" >&2
        return 1
    fi
    micromamba create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "${@:3}"
}

# Unless Open MPI is pinned, the solver may pick version 4.
install_new_stack() {
    conda_install "$NEW_STACK" mpirun openmpi=5 ucx=1.22 ucc
}

install_mpich() {
    conda_install "$MPICH_STACK" mpirun mpich=5 ucx=1.22
}

# Prints NCCL_HEADER, or else the first that is installed, or nothing.
find_nccl_header() {
    local header
    for header in "${NCCL_HEADER:-}" {/usr,/usr/local,/usr/local/cuda,"$SOURCE/build/nccl"}/include/nccl.h; do
        [[ ! -f $header ]] || { echo "$header" && return; }
    done
}

install_nccl_header() {
    [[ $(find_nccl_header) ]] || conda_install "$SOURCE/build/nccl" none 'nccl>=2.28.7' cuda-version=12
}

# Sets NVCC for configure, if that would find none.
install_nvcc() {
    if [[ -z ${NVCC:-} && ! -x /usr/local/cuda/bin/nvcc ]] && ! command -v nvcc >/dev/null; then
        conda_install "$SOURCE/build/cuda" nvcc cuda-version=12 cuda-nvcc-impl cuda-driver-dev &&
            export NVCC=$SOURCE/build/cuda/bin/nvcc
    fi
}
