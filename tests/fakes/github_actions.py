"""Stand-ins for GitHub's checkout, artifact, cache and Python actions, which act would otherwise download.

Artifacts and caches are folders under $FAKE_GITHUB. An upload whose name matches $FAKE_LOSE is lost, as when a runner
dies. `python github_actions.py ACTION` takes the action's inputs as JSON in $FAKE_INPUTS.
"""

import fnmatch
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

INPUTS = {
    "checkout": ["ref", "fetch-depth", "submodules", "lfs", "persist-credentials"],
    "upload-artifact": ["name", "path", "overwrite", "retention-days", "include-hidden-files", "if-no-files-found"],
    "download-artifact": ["pattern", "path", "merge-multiple"],
    "cache/restore": ["path", "key", "restore-keys"],
    "cache/save": ["path", "key"],
    "setup-python": ["python-version", "update-environment"],
}


def upload(store, name, path, *, overwrite=False):
    files = [file for file in Path(path).rglob("*") if file.is_file()]
    assert not any(re.search(r'[":<>|*?\r\n]', str(file.relative_to(path))) for file in files), "a path is not valid"
    if files:
        if overwrite:
            shutil.rmtree(store / "artifacts" / name, ignore_errors=True)
        shutil.copytree(path, store / "artifacts" / name)


def download(store, pattern, path):
    braces = re.fullmatch(r"(.*)\{(.*)\}", pattern)
    globs = [braces[1] + word for word in braces[2].split(",")] if braces else [pattern]
    for artifact in store.glob("artifacts/*"):
        if any(fnmatch.fnmatchcase(artifact.name, glob) for glob in globs):
            shutil.copytree(artifact, path, dirs_exist_ok=True)


def main(action):
    store, inputs = Path(os.environ["FAKE_GITHUB"]), json.loads(os.environ["FAKE_INPUTS"])
    if action == "checkout":
        origin, depth = os.environ["FAKE_REPOSITORY"], inputs["fetch-depth"] or "1"
        commit = subprocess.check_output(["git", "-C", origin, "rev-parse", inputs["ref"] or "HEAD"], text=True).strip()
        shallow = [["init", "-q"], ["fetch", "-q", f"--depth={depth}", f"file://{origin}", commit]]
        for command in (*([["clone", "-q", origin, "."]] if depth == "0" else shallow), ["checkout", "-q", commit]):
            subprocess.run(["git", *command], cwd=os.environ["GITHUB_WORKSPACE"], check=True)
    elif action == "upload-artifact":
        if not fnmatch.fnmatchcase(inputs["name"], os.environ.get("FAKE_LOSE", "")):
            upload(store, inputs["name"], inputs["path"], overwrite=inputs["overwrite"] == "true")
    elif action == "download-artifact":
        download(store, inputs["pattern"], inputs["path"])
    elif action == "setup-python":
        with Path(os.environ["GITHUB_OUTPUT"]).open("a") as outputs:
            print(f"python-path={sys.executable}", file=outputs)
    else:
        # As on GitHub, a cache is found only under the very text of the path with which it was saved.
        caches = store / "caches" / hashlib.sha256(inputs["path"].encode()).hexdigest()
        if action == "cache/save":
            shutil.copytree(inputs["path"], caches / inputs["key"])
        elif saved := sorted(caches.glob(f"{inputs['restore-keys']}*")):
            shutil.copytree(saved[-1], inputs["path"])


if __name__ == "__main__":
    main(sys.argv[1])
