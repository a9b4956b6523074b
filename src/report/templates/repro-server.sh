#!/usr/bin/env bash
# Shows a `{{ fault.verdict }}` finding of pplfuzz's with llama.cpp's own llama-server, and curl.
#
#   {{ stem }}.sh [BUILD{{ "_A BUILD_B" if two_builds }}]
#
# A BUILD is a build folder, an install prefix or one of its programs; the default is the llama-server on the PATH.
# MODEL=FILE names another model. Exits 1 when the fault shows, 0 when it doesn't, and 125 when it can't tell.
#
# Quoted settings are meant literally, and a side's settings and requests are found by name.
# shellcheck disable=SC1003,SC1112,SC2016,SC2034,SC2088,SC2317,SC2329
export LC_ALL=C GGML_NO_BACKTRACE=1 OMP_WAIT_POLICY=passive
here=$(dirname -- "$0") || exit 125
[[ $here == /* ]] || here=$PWD/$here

text={{ text|shell }}
chunk={{ chunk }}
{% for side in sides %}

flags_{{ side.name }}=({{ side.flags }})
defaults_{{ side.name }}=({{ side.defaults }})
variables_{{ side.name }}=({{ side.variables }})
model_{{ side.name }}=$here/{{ side.model|shell }}
{% if side.recorded %}
[[ ! -f {{ side.recorded|shell }} ]] || model_{{ side.name }}={{ side.recorded|shell }}
{% endif %}
{% if stand_in %}
[[ -f $model_{{ side.name }} ]] || model_{{ side.name }}=$here/{{ stand_in|shell }} # a twin with random weights
{% endif %}
requests_{{ side.name }}() {
{% for request in side.requests %}
    # {{ request.meaning }}
    {{ request.call }}
{% endfor %}
}
{% endfor %}

cannot_tell() { echo "Cannot tell: $1"; exit 125; }
fails() { echo "side $side: $1"; tail -n 5 "$work/log"; echo 'The fault shows: llama-server fails on a valid request.'; exit 1; }
stop_server() { [[ -z $server ]] || { kill -9 "$server"; wait "$server"; } 2>/dev/null; server=; }
post() { curl -s --noproxy '*' -m "${TIME_LIMIT:-{{ fault.time_limit or 600 }}}" -H "Authorization: Bearer $key" -H 'Content-Type: application/json' --data-binary @- "${@:2}" "$url$1"; }

# The first $1 tokens, a draft of $2, and $3 more of the text. A draft is the text backwards, and never starts as it goes on.
prompt() {
    local ids=("${tokens[@]:0:$1}") at=$((chunk - 1)) count
    while ((at > 1 && tokens[at] == tokens[$1])); do at=$((at - 1)); done
    for ((count = 0; count < $2; count++)); do ids+=("${tokens[at]}") && at=$((at > 1 ? at - 1 : chunk - 1)); done
    ids+=("${tokens[@]:$1:$3}")
    local IFS=,
    echo "[${ids[*]}]"
}

# For the prompts $1, which are made to go on with $3 tokens of the text from position $2, and the options $4.
body() {
    printf '{"prompt":%s,"n_predict":%s%s,"temperature":0,"grammar":"root ::=%s"}' "$1" "$3" "$4" "$(printf ' <[%s]>' "${tokens[@]:$2:$3}")"
}

checked() {
    case $1 in
    000) fails 'no answer, as the server has died or hangs' ;;
    5*) fails "HTTP $1: $(head -c 300 "$work/reply")" ;;
    esac
}

# $5 has the position in the text of each generated token's probabilities, or - where they are of another text.
ask() {
    local status
    status=$(body "$1" "$2" "$3" "$4${5:+,\"n_probs\":$vocabulary}" | post /completion -o "$work/reply" -w '%{http_code}')
    checked "$status"
    [[ $status == 200 ]] || cannot_tell "the server declines a request: $(head -c 300 "$work/reply")"
    grep -aoE '"top_logprobs"|"id":[0-9]+|"logprob":[^,}]+|}\]' "$work/reply" | awk -F: -v rows="$5" '
        BEGIN { split(rows, position, " ") }
        /^"top/ { kept = position[++row] != "-"; if (kept) print "row", position[row] }
        /^}/ { kept = 0 }
        /^"id/ { id = $2 }
        /^"logprob/ && kept { print id, $2 }' >>"$work/rows-$side"
}

cancel() { body "$1" "$2" "$3" "$4,\"stream\":true" | post /completion -N | head -c 1 >/dev/null; }

on_slot() { checked "$(post "/slots/$1?action=$2" -o "$work/reply" -w '%{http_code}' <<<'{"filename":"slot.bin"}')"; }

run_side() {
    side=$1
    local own_flags="flags_${side}[@]" own_defaults="defaults_${side}[@]" own_variables="variables_${side}[@]" own_model=model_$side
    local flags=("${!own_flags}") defaults=("${!own_defaults}") variables=("${!own_variables}")
    local build=${2:-$(command -v llama-server || command -v llama)} model=${MODEL:-${!own_model}} program=() place help flag known=()
    [[ -f $model ]] || cannot_tell "there is no model $model; set MODEL{{ ", or run twin-repro.sh" if has_twin_files }}"
    [[ -d $build ]] || build=$(dirname -- "$build")
    for place in . bin build/bin; do [[ ! -f $build/$place/llama ]] || program=("$build/$place/llama" serve); done
    for place in . bin build/bin; do [[ ! -x $build/$place/llama-server ]] || program=("$build/$place/llama-server"); done
    [[ -n ${program[0]} ]] || cannot_tell 'there is no llama-server; name a build that has one'
    place=$(dirname -- "${program[0]}")
    local environment=(env "LD_LIBRARY_PATH=$place:$place/../lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" "${variables[@]}")
    help=$("${environment[@]}" "${program[@]}" --help 2>&1)
    for flag in "${defaults[@]}" --no-warmup; do [[ $help != *"$flag"* ]] || known+=("$flag"); done
    [[ $help != *--fit* ]] || known+=(-fit off)
    local port=${PORT:-$((20000 + RANDOM % 12000))}
    url=http://127.0.0.1:$port key=$RANDOM$RANDOM$RANDOM
    : >"$work/log" # or it could be read before the server has opened it
    "${environment[@]}" "${program[@]}" -m "$model" "${flags[@]}" "${known[@]}" --host 127.0.0.1 --port "$port" --api-key "$key" \
        --slot-save-path "$work" >"$work/log" 2>&1 &
    server=$!
    until grep -qa listening "$work/log" && post /tokenize -f -o "$work/reply" <<<"$text"; do
        if ! kill -0 "$server" 2>/dev/null; then
{% if fault.stage in ["load", "context"] %}
            grep -qa "couldn't bind" "$work/log" || fails 'the server does not start'
{% endif %}
            cannot_tell "the server does not start: $(tail -n 3 "$work/log")"
        fi
        sleep 0.1
    done
    read -ra tokens < <(tr -c '0-9' ' ' <"$work/reply")
    ((${{ "{#" }}tokens[@]} >= chunk)) || cannot_tell 'the text is shorter than a chunk'
    vocabulary=$(post /v1/models -X GET </dev/null | grep -aoE '"n_vocab":[0-9]+' | tr -dc 0-9)
    : >"$work/rows-$side"
    "requests_$side" 2>/dev/null
    stop_server
}

{% if fault.symptom != "failure" %}
# Each row of side B against side A's at the same position. A position is as far off as its worst row.
compare() {
    awk -v limit={{ fault.threshold.kl if fault.threshold else 0 }} -v at_median={{ 1 if fault.threshold and fault.threshold.at_median else 0 }} '
        function close_row() { if (at != "" && (!(at in worst) || kl > worst[at])) worst[at] = kl }
        $2 == "null" { not_finite = 1; next }
        $1 == "row" { if (FNR < NR) { close_row(); at = $2; kl = 0 } else first = $2; next }
        { value = $2 < -80 ? -80 : $2 }
        FNR == NR { a[first, $1] = value; next }
        { gap = value - a[at, $1]; kl += exp(a[at, $1]) * (exp(gap) - 1 - gap) }
        END {
            close_row()
            if (not_finite) { print "The fault shows: a side gives NaN."; exit 1 }
            for (at in worst) { compared++; differing += worst[at] > limit; if (worst[at] > most) most = worst[at] }
            if (!compared) { print "Cannot tell: the server gave no probabilities"; exit 125 }
            printf "KL is above %.2e at %d of %d positions; the worst is %.2e\n", limit, differing, compared, most
            if (differing > 0 && (!at_median || 2 * differing >= compared)) { print "The fault shows: the sides differ."; exit 1 }
        }' "$work/rows-a" "$work/rows-b" || exit
}

{% endif %}
command -v curl >/dev/null || cannot_tell 'there is no curl'
work=$(mktemp -d) || exit 125
trap 'stop_server; rm -rf "$work"' EXIT
unset "${!LLAMA_ARG_@}" \
{% for some in switches|batch(4) %}
    {{ some|join(" ") }}{{ "" if loop.last else " \\" }}
{% endfor %}
for ((repeat = 0; repeat < ${REPEATS:-{{ fault.repeats }}}; repeat++)); do
    run_side a "$1"
    run_side b "${2:-$1}"
{% if fault.symptom != "failure" %}
    compare
{% endif %}
done
echo 'The fault does not show.'
