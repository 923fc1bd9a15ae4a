#!/usr/bin/env bash
# From your own images to a deployed model: examples/train_and_deploy.sh IMAGE_DIRECTORY SMALL.png OUT.png [STEPS]
# It fine-tunes fast_x4. 5,000 steps take a few minutes on two cores.
set -euo pipefail

sr-train --stage deterministic --preset fast --init fast_x4 --data "$1" --steps "${4:-5000}" -o runs/mine
sr-export runs/mine --data "$1" -o deployed
sr-upscale "$2" -m deployed/mine.onnx -o "$3"
