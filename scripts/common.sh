# Sourced by the other scripts.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)

cache=${PPLFUZZ_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/pplfuzz-test}
[[ $cache == /* ]] || cache=$PWD/$cache

have() { command -v "$1" >/dev/null; }

# rustup puts cargo here, and only a login shell learns of it.
have cargo || PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }

die() {
    say "$@"
    exit 1
}

# Keeps two scripts from filling the same part of the cache at once. Held until the shell exits.
lock_cache() {
    mkdir -p "$cache"
    if have flock; then
        exec 9>"$cache/$1.lock"
        flock 9
    fi
}

# Prints the path of a virtual environment that holds scripts/requirements.txt.
python_env() (
    local folder=$cache/venv list=$root/scripts/requirements.txt
    lock_cache venv
    # The copy of the list is written last, so an interrupted install is done again.
    if ! cmp -s "$list" "$folder/requirements.txt" || ! [[ -x $folder/bin/python ]]; then
        "$root/scripts/setup" --only python >&2 || exit
        say "installing scripts/requirements.txt in $folder"
        python3 -m venv --clear "$folder" >&2 || exit
        "$folder/bin/python" -m pip install --quiet --disable-pip-version-check -r "$list" >&2 || exit
        cp "$list" "$folder/requirements.txt" || exit
    fi
    echo "$folder"
)

# conda_prefix PREFIX PACKAGE...: a prefix can't be moved once made, so a marker beside it says that it is unfinished.
conda_prefix() {
    local client
    [[ -e $1.unfinished || ! -d $1/conda-meta ]] || return 0
    "$root/scripts/setup" --only conda || exit
    client=$(command -v micromamba || command -v mamba || command -v conda)
    say "fetching ${*:2} from conda-forge"
    mkdir -p "$(dirname "$1")"
    touch "$1.unfinished"
    rm -rf "$1"
    "$client" create --quiet --yes --prefix "$1" --override-channels --channel conda-forge "${@:2}" >&2 ||
        die "could not fetch ${*:2}"
    rm "$1.unfinished"
}

# Prints the prefix of a Rust that compiles for other platforms, with linkers for an old glibc.
cross_toolchain() (
    lock_cache cross-rust
    conda_prefix "$cache/cross-rust" rust{,-src,-std-aarch64-unknown-linux-gnu,-std-aarch64-apple-darwin,-std-x86_64-pc-windows-msvc}=1.94.0 \
        sysroot_linux-{64,aarch64}=2.17 gcc_impl_linux-aarch64
    echo "$cache/cross-rust"
)

# Runs cargo in this checkout. The scripts all pass --release, so that they share one compiled llama.cpp.
run_cargo() (
    cd "$root" || exit
    # llama.cpp's CMake uses ccache when it finds it. Relative paths let its entries serve another checkout.
    export CCACHE_BASEDIR=${CCACHE_BASEDIR:-$root} CCACHE_NOHASHDIR=1
    # With this set, llama.cpp is compiled without its vector kernels.
    unset SOURCE_DATE_EPOCH
    exec cargo "$@"
)
