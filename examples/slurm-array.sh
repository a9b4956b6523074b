#!/usr/bin/env bash
# Submits a campaign as a Slurm job array, with one task for each shard, and a job that then merges their results.
#
#   slurm-array.sh SHARDS FOLDER [arguments of pplfuzz fuzz]
#   slurm-array.sh 16 campaign --a ~/llama.cpp/build --time 8h
#
# Every node must see FOLDER, the builds, the model and pplfuzz ($PPLFUZZ, or else the one on the PATH).
# Change the resources below, or set SBATCH_PARTITION, SBATCH_GRES, SBATCH_TIMELIMIT and the like.
# The time limit must leave room after --time for the last findings to be shrunk.
#
#SBATCH --job-name=pplfuzz
#SBATCH --cpus-per-task=4
#SBATCH --mem=8G
#SBATCH --time=08:15:00
#SBATCH --open-mode=append
set -euo pipefail

die() {
    echo "slurm-array.sh: $*" >&2
    exit 2
}

submit() {
    [[ $# -ge 2 && $1 =~ ^[1-9][0-9]*$ ]] || die "usage: slurm-array.sh SHARDS FOLDER [arguments of pplfuzz fuzz]"
    local shards=$1 folder=$2 program array merge
    program=$(command -v "${PPLFUZZ:-pplfuzz}") || die "can't find ${PPLFUZZ:-pplfuzz}; set PPLFUZZ to its path"
    mkdir -p "$folder"
    array=$(sbatch --parsable --array="1-$shards" --output="$folder/shard-%a.log" "$0" --shard "$program" "$@")
    # A federation adds its cluster's name after a semicolon.
    array=${array%%;*}
    # With afterany, what a failed or cancelled shard has saved is merged too.
    merge=$(sbatch --parsable --dependency="afterany:$array" --cpus-per-task=1 --output="$folder/merge.log" \
        "$0" --merge "$program" "$folder")
    echo "job $array runs $shards shards, and job ${merge%%;*} merges them into $folder/merged"
}

run_shard() {
    local program=$1 shards=$2 folder=$3/shard-$SLURM_ARRAY_TASK_ID code=0
    # Logits and generated models pass through the cache, so it belongs on the node's own disk.
    PPLFUZZ_CACHE=$(mktemp -d)
    export PPLFUZZ_CACHE
    trap 'rm -rf "$PPLFUZZ_CACHE"' EXIT
    # Slurm signals pplfuzz as well; this only waits for it to wind up.
    trap : TERM
    "$program" fuzz --shard "$SLURM_ARRAY_TASK_ID/$shards" --corpus "$folder/corpus" --out "$folder/crashes" "${@:4}" ||
        code=$?
    # A finding is a result, not a failed job.
    ((code == 1)) || exit "$code"
}

merge_shards() {
    local program=$1 folder=$2
    "$program" corpus merge "$folder/merged" "$folder"/shard-*/
}

case ${1:-} in
--shard) run_shard "${@:2}" ;;
--merge) merge_shards "${@:2}" ;;
*) submit "$@" ;;
esac
