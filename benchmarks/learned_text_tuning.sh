#!/usr/bin/env bash
# learned_tuning.sh for text. Training has some of Banking77's classes. The test has the others, and then CLINC150's.
#
#     benchmarks/learned_text_tuning.sh TEXT_FOLDER OUT
set -euo pipefail
texts=$1 out=$2
run() {
    echo "== $1"
    fewstep train --data "$texts/banking77-train.csv" --ways 10 --validate-every 100 --validation-episodes 10 \
        --test-episodes 20 --out "$out/$1" "${@:2}"
    fewstep evaluate "$out/$1" --data "$texts/clinc150-valid.csv"
}

run plain --method maml --steps 15 --test-steps 15 --inner-lr 2e-3 --iterations 1 --lr 0 --preconditioner-lr 0
for method in gap maml protonet meta-sgd meta-curvature; do
    run "$method" --method "$method"
done
