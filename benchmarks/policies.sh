#!/usr/bin/env bash
# The returns of docs/results.md. Every run resumes, so the script can be stopped and started again.
#
#     benchmarks/policies.sh paper|navigation|three-steps|cheetah|inner-loss OUT [FLAG...]
#
# `paper` takes the whole machine, and the other runs one core each. Flags go to every run.
set -euo pipefail
part=$1 out=$2
shift 2
cores=$(nproc)

# compare RECIPE FOLDER METHODS SEEDS FLAG...: train side by side, then gather the finished runs.
compare() {
    local recipe=$1 folder=$out/$2 methods=$3 seeds=$4
    shift 4
    for seed in $seeds; do for method in $methods; do
        printf '%s\0' --method "$method" --seed "$seed" --out "$folder/$method-seed$seed"
    done; done | OMP_NUM_THREADS=1 xargs -0 -P "$cores" -n 6 fewstep train "$recipe" "$@"
    # shellcheck disable=SC2086
    fewstep compare "$recipe" --methods $methods --seeds $seeds --out "$folder" "$@"
}

four="modgrad gap cavia maml"
as_published=(--inner-loss log --validate-every 10 --validation-episodes 60)
case $part in
paper) time fewstep train navigation-paper --method gap --out "$out/paper" "$@" ;;
navigation) compare navigation navigation "$four" "0 1 2" "${as_published[@]}" --iterations 60 "$@" ;;
three-steps) compare navigation three-steps "$four" "0 1 2" "${as_published[@]}" --steps 3 --iterations 30 "$@" ;;
cheetah) for task in direction velocity; do compare "cheetah-$task" "$task" "gap maml" 0 --inner-loss log --iterations 600 "$@"; done ;;
inner-loss)
    own=(--env fewstep.rl.environments:fewstep/Navigation-v0)
    for loss in ratio log; do
        OMP_NUM_THREADS=1 fewstep train "${own[@]}" --inner-loss $loss --iterations 300 --validate-every 50 --out "$out/$loss" "$@"
        fewstep evaluate "$out/$loss" "${own[@]}" --checkpoint latest --episodes 200
    done
    ;;
*) echo "Unknown part: $part" >&2 && exit 1 ;;
esac
