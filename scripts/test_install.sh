#!/usr/bin/env bash
# Install the last commit as users do, outside the checkout, and run the README's commands.
# An environment may take 6 GB, so there is only ever one.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1
unset PYTHONPATH
python=$(command -v "${PYTHON:-python3}")
PATH=$scratch/env/bin:$PATH

start() {
    echo "== $1"
    "$python" -m venv --clear "$scratch/env"
    hash -r
    cd "$(mktemp -d -p "$scratch")"
}

# The blocks of one language between two of the README's headings.
readme() {
    sed -n '/^## From a CSV file/,/^## Patch/p' "$scratch/clone/README.md" |
        sed -n "/^\`\`\`$1/,/^\`\`\`\$/{/^\`\`\`/!p}"
}

follow_readme() {
    recpatch doctor --fix | tail -n 1
    readme bash | timeout 900 bash -e > output.txt || { cat output.txt; exit 1; }
    grep -E 'auc|Wrote' output.txt | grep -v step
    readme python | python -
}

the_three() {
    pip list --format=freeze --verbose | grep -iE '^(torch|torchrec|fbgemm[-_]gpu[-_a-z]*)=='
    # A release that was installed again has the same version, but newer files.
    stat -c '%n %Y' "$scratch"/env/lib/*/site-packages/{torch,torchrec,fbgemm_gpu}/__init__.py
}

git clone --quiet "$checkout" "$scratch/clone"
url=git+file://$scratch/clone

start "From a wheel"
pip wheel --no-deps --wheel-dir "$scratch" "$scratch/clone"
wheel=$(echo "$scratch"/recpatch-*.whl)
pip install "$wheel"
test -f "$scratch"/env/lib/*/site-packages/recpatch/py.typed
follow_readme
trained=$PWD

start "From a git URL, at first without TorchRec"
pip install "$url"
python -c 'import importlib.util as u; assert not (u.find_spec("torchrec") or u.find_spec("fbgemm_gpu"))'
(cd "$trained" && readme python | python -)
follow_readme

start "Into a working TorchRec environment"
(cd "$scratch/clone" && python -m recpatch.install)
before=$(the_three)
pip install "$wheel"
test "$before" = "$(the_three)"
recpatch doctor | tail -n 1

echo "== The cuda extra"
pip install --upgrade pip
pip install --dry-run --ignore-installed --report report.json "$wheel[cuda]"
python - <<'END'
import json

from recpatch.install.matched_sets import PINNED

chosen = [package["metadata"] for package in json.load(open("report.json"))["install"]]
versions = {m["name"].replace("_", "-"): m["version"].partition("+")[0] for m in chosen}
found = tuple(versions[name] for name in ("torchrec", "torch", "fbgemm-gpu"))
assert found == PINNED and "fbgemm-gpu-cpu" not in versions, versions
print("torchrec %s, torch %s, fbgemm-gpu %s" % found)
END
echo PASSED
