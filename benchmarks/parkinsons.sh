#!/usr/bin/env bash
# The Parkinson's figures of docs/results.md. Each run prints its test error beside the simple baselines'.
#
#     benchmarks/parkinsons.sh parkinsons_updrs.csv OUT
set -euo pipefail
data=$1 out=$2
train() {
    echo "== $1"
    fewstep train --data "$data" --task 'subject#' --target total_UPDRS --ignore motor_UPDRS --shots 10 --out "$out/$1" "${@:2}"
}

train in-order --time test_time
train at-random
