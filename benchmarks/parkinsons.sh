#!/usr/bin/env bash
# The table figures of docs/results.md. Each run prints its test error beside the simple baselines'.
#
#     benchmarks/parkinsons.sh parkinsons_updrs.csv OUT
set -euo pipefail
data=$1 out=$2
mkdir -p "$out"
train() {
    echo "== $1"
    fewstep train --data "$2" --task 'subject#' --target total_UPDRS --shots 10 --out "$out/$1" "${@:3}"
}

train full "$data" --ignore motor_UPDRS
train no-time "$data" --ignore motor_UPDRS test_time
train short "$data" --ignore motor_UPDRS --iterations 300

# As a European spreadsheet saves it: a byte-order mark, semicolons, decimal commas and CRLF.
{ printf '\xef\xbb\xbf' && tr -d '\r' <"$data" | tr ',.' ';,' | sed 's/$/\r/'; } >"$out/european.csv"
train european "$out/european.csv" --ignore motor_UPDRS --iterations 300
score() { fewstep evaluate "$out/$1" --json | grep -o '"mean": [^,]*'; }
[ "$(score short)" = "$(score european)" ] && echo "Both spellings give $(score short)."
