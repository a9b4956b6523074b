#!/usr/bin/env bash
{% if obstacle %}
# The stock tool can't show this `{{ fault.verdict }}` finding of pplfuzz's. {{ stem }}.c, beside this script, can.
echo {{ ("llama-perplexity cannot show this fault: " ~ obstacle ~ ".")|shell }}
echo 'Compile and run {{ stem }}.c instead; its first lines say how.'
{% if has_twin_files %}
echo 'twin-repro.sh and twin-repro.c have another case, on a twin of the model.'
{% endif %}
exit 125
{% else %}
# Shows a `{{ fault.verdict }}` finding of pplfuzz's with llama.cpp's own llama-perplexity.
#
#   {{ stem }}.sh [BUILD_A [BUILD_B]]
#
# A BUILD is a build folder, an install prefix or a llama-perplexity program; the default is the one on the PATH.
{% if two_builds %}
# This finding is a difference between two builds, so name both.
{% endif %}
{% if sides[0].recorded %}
# MODEL=FILE says where the model is, unless it is where it was or beside this script.
{% endif %}
{% if stand_in %}
# Without it, {{ stand_in.file }} stands in: a twin with random weights, which shows the fault with the same text and flags.
{% elif has_twin_files %}
# Without it, twin-repro.sh is run: a smaller case, on a twin with random weights.
{% endif %}
{% if sides[1].model_variable != "MODEL" %}
# Side B has a model of its own: MODEL_B=FILE.
{% endif %}
# Exits 1 when the fault shows, 0 when it doesn't, and 125 when it can't tell.
#
# Quoted settings are meant literally, and a side's settings are read by name, and some functions are called through others.
# shellcheck disable=SC1003,SC1112,SC2016,SC2034,SC2088,SC2317,SC2329
export LC_ALL=C
here=$(dirname -- "$0") || exit 125
[[ $here == /* ]] || here=$PWD/$here

{% for side in sides %}
flags_{{ side.name }}=({{ side.flags }})
{% endfor %}
{% for side in sides %}
variables_{{ side.name }}=({{ side.variables }})
{% endfor %}
{% for side in sides %}
text_{{ side.name }}=$here/{{ side.text|shell }}
{% endfor %}
{% for side in sides %}
model_{{ side.name }}={{ "$here/" ~ side.model|shell if side.model else side.recorded|shell }}
{% if side.recorded and side.model %}
[[ ! -f {{ side.recorded|shell }} ]] || model_{{ side.name }}={{ side.recorded|shell }}
{% endif %}
{% if big_endian and side.model and not side.recorded %}
[[ $(printf '\1\0' | od -An -tu2) != *256* ]] || model_{{ side.name }}=$here/{{ (big_endian ~ side.model)|shell }}
{% endif %}
model_{{ side.name }}=${{ "{" }}{{ side.model_variable }}:-$model_{{ side.name }}}
{% endfor %}
{% if fault.symptom in ["bits", "divergence"] %}
# Where any are given, only these stretches of rows, each FIRST:COUNT, are compared{{ ", to be quick" if same_text else ": up to them, both texts\n# have the same tokens" }}.
spans=({{ spans|join(" ") }})
{% endif %}
{% if fault.threshold %}
# Rounding explains a KL of up to {{ fault.threshold.noise }} at the {{ "median" if fault.threshold.at_median else "worst" }} position, and the finding had {{ fault.threshold.found }}.
threshold={{ fault.threshold.kl }} at_median={{ 1 if fault.threshold.at_median else 0 }}
{% endif %}
{% if stand_in or has_twin_files %}
if [[ ! ${MODEL-} && ! -f $model_a ]]; then
{% if stand_in %}
    if [[ -f $here/{{ stand_in.file }} ]]; then
        echo "The model ${model_a##*/} is missing, so its twin {{ stand_in.file }} stands in, with the same text and flags."
        model_a=$here/{{ stand_in.file }}{{ " model_b=$here/" ~ stand_in.file if sides[1].model_variable == "MODEL" }}
        spans=({{ stand_in.spans|join(" ") }})
{% if stand_in.threshold %}
        threshold={{ stand_in.threshold.kl }} at_median={{ 1 if stand_in.threshold.at_median else 0 }}
{% endif %}
{% endif %}
{% if has_twin_files %}
    {{ "elif" if stand_in else "if" }} [[ -f $here/twin-repro.sh ]]; then
        echo "The model ${model_a##*/} is missing, so twin-repro.sh runs a smaller case on its twin."
        exec "$BASH" "$here/twin-repro.sh" "$@"
{% endif %}
    fi
fi
{% endif %}
# Defaults, spelled out for the builds that have these flags.
{% for side in sides %}
defaults_{{ side.name }}=({{ side.defaults }} --no-escape --no-warmup)
{% endfor %}

unset "${!LLAMA_ARG_@}"
{% for line in switches|batch(4) %}
unset {{ line|join(" ") }}
{% endfor %}
export OMP_WAIT_POLICY=passive GGML_NO_BACKTRACE=1
ulimit -c 0
{% if fault.stage == "tokenize" %}
# Just under the usual 8 MiB: the text was shrunk to the edge in another program, whose stack starts deeper.
ulimit -S -s 8000 2>/dev/null
{% endif %}

# A process is stopped first, so that it starts no other while its children are listed.
end_process() {
    local child
    kill -STOP "$1" || return
    for child in $(pgrep -P "$1" || cat "/proc/$1"/task/*/children); do end_process "$child"; done
    kill -KILL "$1"
}
clean_up() {
    local job
    trap '' HUP INT PIPE QUIT TERM
    for job in $(jobs -pr); do end_process "$job"; done
    wait
    [[ ! $scratch ]] || rm -rf -- "$scratch"
} 2>/dev/null
interrupted() { clean_up; trap - EXIT "$1"; kill -s "$1" $$; exit 125; }
# bash puts a trap off until a command in the foreground has ended, but not while it waits for a job.
interruptibly() { "$@" & wait $!; }
scratch=''
trap clean_up EXIT
{% for signal in ["HUP", "INT", "PIPE", "QUIT", "TERM"] %}
trap 'interrupted {{ signal }}' {{ signal }}
{% endfor %}
scratch=$(mktemp -d) || exit 125

fault() { echo "The fault shows: $*" && exit 1; }
cannot_tell() { echo "Cannot tell: $*" && exit 125; }

find_tool() {
    local build=$1 tool
    [[ -e $build ]] || build=$(command -v -- "$build") || return
    [[ $build == /* ]] || build=$PWD/$build
    if [[ -f $build ]]; then
        [[ ${build##*/} != llama-perplexity* ]] || { echo "$(dirname "$build")/${build##*/}" && return; }
        build=$(dirname "$build")
    fi
    for tool in "$build"/{.,bin,build/bin,bin/Release,llama-*}/llama-perplexity "$build"/{.,bin,build/bin,llama-*}/llama; do
        [[ -d $tool || ! -x $tool ]] || { echo "$tool" && return; }
    done
    return 1
}

# spell TOOL SIDE: sets `program` to the tool's command, and `flags` to the side's settings as this build spells them.
spell() {
    local help flag given="flags_$2[@]" defaults="defaults_$2[@]"
    program=("$1")
    [[ ${1##*/} != llama ]] || program+=(perplexity)
    interruptibly "${program[@]}" --help >"$scratch/help" 2>&1
    help=$(<"$scratch/help")
    flags=()
    set -- "${!given}"
    while (($#)); do
        if [[ $1 == -fa && ! $help =~ --flash-attn\ +\[?on ]]; then
            [[ $2 != on ]] || flags+=(-fa)
            shift
        elif [[ $1 == --no-mmap && $help == *--load-mode* ]]; then
            flags+=(--load-mode none)
        else
            flags+=("$1")
        fi
        shift
    done
    for flag in "${!defaults}"; do
        [[ ! $help =~ ($'\n'|,\ +)${flag}[\ ,] ]] || flags+=("$flag")
    done
    [[ $help != *'--fit '* ]] || flags+=(-fit off)
}

# The tool saves 8 bytes; the chunk size, vocabulary size and chunk count; the tokens; then a row a scored position.
# A row is two floats, and a 16-bit log-probability for each token of the vocabulary.
read_header() {
    vocabulary='' chunks=''
    [[ ! -f $scratch/$1.saved ]] || read -r vocabulary chunks < <(od -An -td4 -j12 -N8 "$scratch/$1.saved" 2>/dev/null)
    row_bytes=$(((vocabulary + vocabulary % 2) * 2 + 8)) rows_start=$((20 + chunks * {{ chunk }} * 4))
    [[ $chunks ]] && (($(wc -c <"$scratch/$1.saved") >= rows_start + chunks * {{ scored }} * row_bytes))
}
bytes() { tail -c "+$(($2 + 1))" "$scratch/$1.saved" | head -c "$3"; }
{% if fault.symptom in ["bits", "divergence"] %}
rows() {
    local span
    for span in "${spans[@]:-0:$((chunks * {{ scored }}))}"; do
        bytes "$1" $((rows_start + ${span%:*} * row_bytes)) $((${span#*:} * row_bytes))
    done
}
{% endif %}
{% if fault.threshold %}

# Prints KL(A || B), and succeeds if it is above the threshold at any position, or with at_median at half of them.
# The tool's own --kl-divergence isn't used: it decodes in other batches, and has no worst position for a short text.
diverges() {
    paste <(rows a | od -An -v -tu2) <(rows b | od -An -v -tu2) |
        awk -v width=$((row_bytes / 2)) -v vocabulary="$vocabulary" -v threshold="$threshold" -v half="$at_median" -v big="$(printf '\1\0' | od -An -tu2)" '
        function scale(low, high) { return (1 + (high % 128 * 65536 + low) / 2 ^ 23) * 2 ^ (int(high / 128) - 127) }
        function compare(   scale_a, scale_b, t, x, y, sum_a, sum_b, gap, kl) {
            low = big == 256 ? 2 : 1; high = 3 - low # the halves of a float
            scale_a = scale(a[low], a[high]); scale_b = scale(b[low], b[high])
            for (t = 5; t <= vocabulary + 4; t++) if (a[t] + b[t] > 0) {
                x = (a[t] - 65535) * scale_a; y = (b[t] - 65535) * scale_b
                sum_a += exp(x); sum_b += exp(y); gap += exp(x) * (x - y)
            }
            kl = sum_a ? gap / sum_a + log(sum_b / sum_a) : 0
            if (a[2 + high] % 32768 >= 32640 || b[2 + high] % 32768 >= 32640) kl = 1e6 # NaN or infinity
            rows++; total += kl; above += (kl > threshold + 0); if (kl > worst) worst = kl
        }
        { for (i = 1; i <= NF / 2; i++) { a[++n] = $i; b[n] = $(i + NF / 2); if (n == width) { compare(); n = 0 } } }
        END {
            printf "KL: mean %.2e, worst %.2e; above %s at %d of %d positions\n", total / rows, worst, threshold, above, rows
            exit !(half ? above * 2 >= rows : above > 0)
        }'
}
{% endif %}

# run SIDE TOOL: sets `printed` to the side's perplexities, and `trouble` to what went wrong, if anything did.
run() {
    local side=$1 tool=$2 log=$scratch/log status try
    local model=model_$1 text=text_$1 variables="variables_$1[@]" libraries=${2%/*}:${2%/*}/../lib
    local -x LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} DYLD_LIBRARY_PATH=$libraries
    [[ -f ${!model} ]] || cannot_tell "the model ${!model##*/} is missing; name it with MODEL=FILE"
    spell "$tool" "$side"
    ((round > 1)) || echo "$side\$" "${!variables}" llama-perplexity -m "${!model##*/}" -f "${!text##*/}" "${flags[@]}"
    # Some builds lose the end of their output on a busy machine, and still exit 0.
    for ((try = 0; try < {{ 40 if fault.symptom == "non-finite" else 6 }}; try++)); do
        rm -f "$scratch/$side.saved"
        trouble=''
        {
            (
                for assignment in "${!variables}"; do export "${assignment?}"; done
                exec "${program[@]}" -m "${!model}" -f "${!text}" "${flags[@]}" --kl-divergence-base "$scratch/$side.saved"
            ) </dev/null >"$scratch/out" 2>"$log" &
{% if fault.time_limit %}
            local deadline=$((SECONDS + ${TIME_LIMIT:-{{ fault.time_limit }}}))
            while kill -0 $! && ((SECONDS < deadline)); do sleep 0.1; done
            ! end_process $! || trouble="is still running after ${TIME_LIMIT:-{{ fault.time_limit }}} s"
{% endif %}
            wait $!
            status=$?
        } 2>/dev/null
        printed=$(grep -aoE '\[[0-9]+\][^,]*,' "$scratch/out" | tr -d '\n')
        if ! read_header "$side" || [[ $printed == *"[$chunks]"* ]]; then break; fi
    done
    [[ ! $printed ]] || echo "$printed"
    if read_header "$side"; then
{% if fault.symptom == "non-finite" %}
        [[ $printed == *"[$chunks]"* ]] || cannot_tell "the tool keeps losing the end of its output"
{% else %}
        [[ $printed == *"[$chunks]"* ]] || { printed='' && echo "(Its perplexities were lost; the saved file is whole.)"; }
{% endif %}
        [[ ! $printed =~ nan|inf ]] || trouble='gives NaN or infinity'
        return
    fi
    grep -av '^ *$' "$log" | tail -n 6
    if [[ $trouble ]]; then
        return
    elif ((status == 126 || status == 127)) || grep -aqE 'invalid argument|while handling argument' "$log"; then
        cannot_tell "this build can't take side $side"
    elif grep -aqiE 'bad_alloc|out of memory|failed to allocate' "$log"; then
        cannot_tell "side $side ran out of memory"
{% if fault.stage != "load" %}
    elif grep -aqE 'error loading model|failed to load model' "$log"; then
        cannot_tell "this build can't load the model"
{% endif %}
    elif ((status == 0)) && [[ ! $chunks && -f $scratch/$side.saved ]]; then
{% if fault.stage == "tokenize" %}
        return # The text is short for the tool, but it was tokenized.
{% else %}
        cannot_tell "the text is shorter than two chunks"
{% endif %}
    elif ((status > 128)); then
        trouble="is killed by SIG$(kill -l $((status - 128)))"
    else
        trouble="stops early, with exit code $status"
    fi
}

{% if two_builds %}
(($# == 2)) || cannot_tell "this finding needs two builds: {{ stem }}.sh BUILD_A BUILD_B"
{% endif %}
build_a=${1:-llama-perplexity}
build_b=${2:-$build_a}
tool_a=$(find_tool "$build_a") || cannot_tell "found no llama-perplexity at $build_a"
tool_b=$(find_tool "$build_b") || cannot_tell "found no llama-perplexity at $build_b"

{% if fault.repeats > 1 %}
# The fault showed in {{ fault.hits }} of {{ fault.runs }} runs.
{% endif %}
for ((round = 1; round <= ${REPEATS:-{{ fault.repeats }}}; round++)); do
    run a "$tool_a"
    printed_a=$printed trouble_a=$trouble
    run b "$tool_b"
{% if not fault.both_may_fail %}
    [[ ! $trouble_a || ! $trouble ]] || cannot_tell "both sides fail: a $trouble_a, and b $trouble"
{% endif %}
    failed=${trouble_a:+side a $trouble_a}
    failed=${failed:-${trouble:+side b $trouble}}
{% if fault.symptom == "failure" %}
    [[ $failed != *NaN* ]] || cannot_tell "$failed, which is another fault"
    [[ ! $failed ]] || fault "$failed"
{% else %}
{% if fault.symptom != "tokens" %}
    [[ $failed != *NaN* ]] || fault "$failed"
{% endif %}
    [[ ! $failed ]] || cannot_tell "$failed, which is another fault"
{% endif %}
{% if fault.symptom in ["tokens", "bits", "divergence"] and same_text %}
    cmp -s <(bytes a 16 $((rows_start - 16))) <(bytes b 16 $((rows_start - 16))) ||
        {{ "fault" if fault.symptom == "tokens" else "cannot_tell" }} "the sides tokenize the text differently"
{% endif %}
{% if fault.symptom == "bits" %}
{% if same_text %}
    [[ ! $printed_a || ! $printed || $printed_a == "$printed" ]] || fault "the perplexities differ"
{% endif %}
    cmp -s <(rows a) <(rows b) || fault "the saved log-probabilities differ"
{% elif fault.threshold %}
    ! interruptibly diverges || fault "the sides differ by more than rounding explains"
{% endif %}
done
{% if blind %}
cannot_tell "no fault shows, but the tool missed it on the faulty build too; use {{ stem }}.c"
{% else %}
echo "The fault does not show."
{% endif %}
{% endif %}
