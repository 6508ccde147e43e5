#!/usr/bin/env bash
# Builds an archive that checks and times Temper on a machine that has a GPU, but no Rust and no network.
#
# Usage: scripts/make_gpu_bundle.sh [FEATURES] [ARCHIVE]
# FEATURES are Cargo's, by default `cuda`. ARCHIVE is by default target/temper-gpu-check.tar.xz.
set -euo pipefail
features=${1:-cuda}
root=$(realpath "$(dirname "$0")/..")
target=${CARGO_TARGET_DIR:-$root/target}
archive=${2:-$target/temper-gpu-check.tar.xz}
max_bytes=$((64 << 20))

cargo build --manifest-path "$root/Cargo.toml" --release --locked --features "$features" --bin temper

staging=$(mktemp -d)
trap 'rm -rf "$staging"' EXIT
bundle=$staging/temper-gpu-check
mkdir -p "$bundle/models"
strip -o "$bundle/temper" "$target/release/temper"
cp "$root"/scripts/gpu_check/*.{py,json} "$root"/LICENSE-* "$bundle"
cp -r "$root/src/bench/shapes" "$bundle"
cp -r "$root"/models/{llama,olmoe} "$bundle/models"
tar --create --xz --file "$archive" --directory "$staging" temper-gpu-check

bytes=$(wc -c <"$archive")
if [ "$bytes" -gt "$max_bytes" ]; then
    echo "error: $archive has $bytes bytes, which is over 64 MiB" >&2
    exit 1
fi
echo "Wrote $archive ($((bytes >> 20)) MiB). On the machine with the GPU, run:"
echo "  tar xf $(basename "$archive") && python3 temper-gpu-check/check_gpu.py"
