#!/usr/bin/env bash
# The Omniglot figures of docs/results.md. Every run resumes, so the script can be stopped and started again.
#
#     benchmarks/omniglot.sh tune|short|full DATA OUT [METHOD...]
set -euo pipefail
part=$1 data=$2 out=$3
shift 3
methods=${*:-gap maml approx-gap}

train() { fewstep train omniglot --data "$data" --out "$out/$1" "${@:2}"; }

# Settings are compared on validation characters. The test score that training ends with is not looked at.
tune() {
    local name
    name=tune$(printf '_%s' "${@#--}")
    train "$name" --iterations 1000 --validate-every 100000 --validation-episodes 400 --test-episodes 2 "$@" >/dev/null
    echo "$*: $(fewstep evaluate "$out/$name" --split val --episodes 400)"
}

for method in $methods; do
    case $part in
    tune)
        for rate in 2e-3 5e-3 1e-2; do tune --method "$method" --lr $rate; done
        tune --method "$method" --lr 5e-3 --inner-lr 0.4
        if [ "$method" = gap ]; then
            tune --tau 1e-3
            tune --tau 0.1
            tune --gradient detached
        fi
        ;;
    short) train "short_$method" --method "$method" --iterations 1000 ;;
    full)
        train "$method" --method "$method"
        fewstep evaluate "$out/$method" --normalization transductive
        ;;
    *) echo "The first argument is tune, short or full, not $part." >&2 && exit 1 ;;
    esac
done
