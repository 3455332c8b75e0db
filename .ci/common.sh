# shellcheck shell=bash
# What the scripts that build and test a wheel share. They work in a copy of the tracked files.
# KEEP=FOLDER keeps that copy, the wheel and the environments, and uses them again.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Packages are installed uncompiled, and each module is compiled once, when it is first imported.
unset PYTHONDONTWRITEBYTECODE PYTHONPATH
export PIP_ROOT_USER_ACTION=ignore PIP_DISABLE_PIP_VERSION_CHECK=1
export warnings="-Wall -Wextra -Werror"

scratch=$(realpath -m "${KEEP:-$(mktemp -d)}")
[ -n "${KEEP:-}" ] || trap 'rm -rf "$scratch"' EXIT
rm -rf "$scratch/source"
mkdir -p "$scratch/source"
git ls-files -z | xargs -0 cp --parents -t "$scratch/source"
cd "$scratch"

# conda_python FOLDER VERSION [ARGUMENT...]
conda_python() {
    [ -d "$1" ] || micromamba create -qy -p "$1" -c conda-forge "python=$2" "${@:3}"
}

# Builds into built/, unless a wheel was kept there, and shows the log only if that fails.
build_wheel() {
    if compgen -G "built/*.whl" >/dev/null; then return; fi
    python -m build source --outdir built "$@" >build.log 2>&1 ||
        { tail -n 100 build.log && exit 1; }
    # A target may be left out for an old compiler, which none of these is.
    if grep "left out" build.log; then exit 1; fi
}

# install_foreign FOLDER WHEEL [ARGUMENT...]: installs it and what the tests need, for another system.
install_foreign() {
    pip install -q --no-compile --only-binary :all: --python-version 3.11 --upgrade --target "$1" \
        "${2}[test]" "${@:3}"
}

# Without its source folders, the copy can import only the installed package.
enter_tests() {
    cd "$scratch/source"
    rm -rf fastattn csrc
}
