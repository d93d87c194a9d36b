#!/usr/bin/env bash
# Run the tests on the lowest versions that recpatch declares, with the pinned torch and TorchRec.
# The arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
trap 'rm -rf .lowest' EXIT

"${PYTHON:-python3}" -m venv --clear .lowest
export PIP_QUIET=1
.lowest/bin/python -m recpatch.install
.lowest/bin/python -m pip install --no-deps --editable .
.lowest/bin/python scripts/lowest_versions.py > .lowest/pins.txt
cat .lowest/pins.txt
.lowest/bin/python -m pip install --constraint .lowest/pins.txt --editable '.[s3]'
# s3fs fixes botocore, and pip would try hundreds of releases of boto3 to find the one that fits.
.lowest/bin/python -m pip freeze | sed -n 's/^botocore==/boto3==/p' >> .lowest/pins.txt
.lowest/bin/python -m pip install --constraint .lowest/pins.txt --editable '.[test]'
.lowest/bin/python -m pytest "$@"
