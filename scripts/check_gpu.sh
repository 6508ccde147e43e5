#!/usr/bin/env bash
# Checks and times the GPU builds on a machine with an NVIDIA card: all of them, or those given as arguments.
# It needs the CUDA toolkit, the topics data, and a Python with PyTorch for CUDA, transformers and PEFT.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
[ $# -gt 0 ] || set -- cuda wgpu

failed=()
try() {
    printf '\n== %s\n' "$*"
    "$@" || failed+=("$*")
}

for features in "$@"; do
    cargo_test=(cargo test --release --features "$features")
    try cargo run --release --features "$features" -- doctor
    try "${cargo_test[@]}" --lib gpu
    try "${cargo_test[@]}" --test cli backends::
    try "${cargo_test[@]}" --test cli -- --ignored --test-threads 1 --nocapture real::quick
    try env BENCH_FEATURES="$features" BENCH_TORCH_DEVICE=cuda \
        python benches/compare.py svf-step cem-generation lora-step generate-32 generate-1
done

[ ${#failed[@]} = 0 ] || { printf 'failed: %s\n' "${failed[@]}"; exit 1; }
