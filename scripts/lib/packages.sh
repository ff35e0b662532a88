# shellcheck shell=bash
# Installs the Debian packages that a script needs.

# What it takes to build everything and to run a job in isolation.
# shellcheck disable=SC2034
BUILD_PACKAGES=(gcc gfortran libc6-dev make pkg-config iproute2 procps
    libucx-dev libsodium-dev libopenmpi-dev openmpi-bin libhwloc-dev libcmocka-dev libdlpack-dev)

# install_packages PACKAGE...
# Touches the system only if one is missing. Without dpkg it does nothing, and configure will say
# what it lacks.
install_packages() {
    command -v dpkg-query >/dev/null || return 0

    local package missing=()
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
            missing+=("$package")
    done
    ((${#missing[@]} > 0)) || return 0

    local apt=(flock "${BASH_SOURCE[0]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
    if ((EUID != 0)); then
        if ! command -v sudo >/dev/null; then
            echo "Packages are missing. As root, run: apt-get install ${missing[*]}" >&2
            return 1
        fi
        apt=(sudo "${apt[@]}")
    fi
    echo "Installing ${missing[*]}"
    # One dead repository fails the update, though the others may have all that is needed.
    "${apt[@]}" update || true
    "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null
}
