#!/usr/bin/env bash
# Run the tests of the patches, checkpoints and trainer on several TorchRec releases. Each
# environment takes about 5 GB, so there is only ever one.
set -euo pipefail
cd "$(dirname "$0")/.."
trap 'rm -rf .matrix' EXIT

failed=()
for version in "$@"; do
    echo "== TorchRec $version"
    "${PYTHON:-python3}" -m venv --clear .matrix
    PIP_QUIET=1 .matrix/bin/python -m recpatch.install "$version"
    .matrix/bin/python -m pip install --quiet --editable '.[test]'
    .matrix/bin/python -m pytest --quiet --numprocesses 2 --dist worksteal \
        tests/{patches,sharded,training} || failed+=("$version")
done

if [ ${#failed[@]} -gt 0 ]; then
    echo "Failed on TorchRec ${failed[*]}" >&2
    exit 1
fi
