#!/usr/bin/env bash
# Do five meta-learned steps of tuning beat fifteen plain ones? Training has every other class of the road signs. The
# test has the remaining signs, and then birds, which are another domain.
#
#     benchmarks/learned_tuning.sh SIGNS BIRDS OUT [METHOD...]
set -euo pipefail
signs=$1 birds=$2 out=$3
shift 3
mkdir -p "$out/classes"
find "$signs" -mindepth 1 -maxdepth 1 -type d | LC_ALL=C sort | sed -n '1~2p' | xargs -d '\n' cp -rn -t "$out/classes"
for method in ${*:-maml meta-sgd meta-curvature gap ridge}; do
    fewstep train --data "$out/classes" --method "$method" --image-size 112 --shots 5 --validate-every 100 \
        --validation-episodes 10 --test-episodes 5 --out "$out/$method"
done
[ $# -eq 0 ] || exit 0
ways=(default steps=5,lr=6e-3 steps=5,lr=6e-3,r_fc=0.02 "$out"/{maml,meta-sgd,meta-curvature,gap,ridge} --half 1 --tasks 12)
python "$(dirname "$0")/photo_tuning.py" "$signs" "${ways[@]}" --tracks
python "$(dirname "$0")/photo_tuning.py" "$birds" "${ways[@]}"
