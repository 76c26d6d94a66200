"""The steps that several jobs of a generated workflow share, among them those that install Seatrial.

Only the step that fetches Seatrial sees a secret, and that step runs none of the fetched code.
"""

import importlib.metadata
import json
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from seatrial.integrations.github.job_environment import GHCR
from seatrial.integrations.github.workflows.contents import Contents
from seatrial.integrations.github.workflows.matrix import all_stacks
from seatrial.integrations.github.workflows.rendering import YamlMap, expression, literal
from seatrial.planning.manifest.schema import Manifest
from seatrial.planning.manifest.trigger_schema import Action, GitHub
from seatrial.runner.git import dir_in_repository

# pip takes extras after a path, or in `seatrial[EXTRAS] @ URL`.
_REQUIREMENT = re.compile(r"(?:[\w.-]+\s*(\[[\w, -]+\])?\s*@\s*(?=[\w+]+://))?(.*?)(\[[\w, -]+\])?", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class InstallSource:
    # A URL, an absolute path, or a path from the top of the repository that starts with "./".
    location: str
    extras: str = ""
    # What follows the URL's "#", such as a checksum.
    fragment: str = ""
    # The branch, tag or commit. None unless the source is a git repository.
    ref: str | None = None

    @classmethod
    def parse(cls, text: str, directory: str) -> "InstallSource":
        """Read a requirement in pip's notation. A relative path starts at `directory` within the repository."""
        match = _REQUIREMENT.fullmatch(text)
        assert match
        location, extras = match[2], match[1] or match[3] or ""
        if "://" not in location:
            path = posixpath.normpath(posixpath.join(directory, location))
            return cls(location=path if path.startswith("/") else f"./{path}", extras=extras)
        location, _, fragment = location.partition("#")
        if not location.startswith("git+"):
            return cls(location=location, extras=extras, fragment=fragment)
        url, ref = location.removeprefix("git+"), "HEAD"
        if "@" in urlsplit(url).path:
            url, _, ref = url.rpartition("@")
        return cls(location=url, extras=extras, fragment=fragment, ref=unquote(ref))

    @property
    def scheme(self) -> str:
        return urlsplit(self.location).scheme

    @property
    def subdirectory(self) -> str:
        return parse_qs(self.fragment).get("subdirectory", ["."])[0]

    @property
    def is_in_repository(self) -> bool:
        return self.location.startswith("./")

    @property
    def is_on_runner(self) -> bool:
        return self.location.startswith(("/", "file://"))


def own_origin() -> str | None:
    """The URL and commit from which pip installed this Seatrial, if that is a repository that runners can reach."""
    try:
        origin = json.loads(importlib.metadata.distribution("seatrial").read_text("direct_url.json") or "{}")
        # What stands before the host may be a token.
        address = re.sub(r"^(https?://)[^/]*@", r"\1", origin["url"])
        url = f"{origin['vcs_info']['vcs']}+{address}@{origin['vcs_info']['commit_id']}"
    except (importlib.metadata.PackageNotFoundError, ValueError, KeyError):
        return None
    directory = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
    return None if address.startswith("file:") else url + directory


_FETCHED_PYTHON = "3.12"
_FETCHED = f"{expression('runner.temp')}/seatrial-source"

_FIND_SEATRIAL = """\
command -v seatrial || { echo "::error::Seatrial is not here. Set github.install in the manifest."; exit 2; }
"""
# Debian's Python cannot create a venv until ensurepip is installed.
_FIND_PYTHON = """\
for python in "$PYTHON" python3.12 python3.13 python3.11 python3.14; do
  if "$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
    echo "path=$python" >>"$GITHUB_OUTPUT"
    break
  fi
done
"""
# GitHub's builds of Python find their shared library by themselves only under /opt/hostedtoolcache.
_FIND_LIBRARY = """\
echo "LD_LIBRARY_PATH=${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" >>"$GITHUB_ENV"
"""
_START = """\
fail() { echo "::error::Seatrial cannot be fetched from $URL. $ADVICE"; exit 2; }
rm -rf "$FOLDER" && mkdir -p "$FOLDER" && cd "$FOLDER"
"""
_LOGIN = """\
LOGIN=$(printf %s "$SECRET" | tr -d '[:space:]')
[[ $LOGIN == *:* ]] || LOGIN=x-access-token:$LOGIN
"""
# The empty helper turns off the runner's own credential helper, which might store the token.
_GIT_TOKEN = """\
export LOGIN
[ -z "$SECRET" ] || options=(-c credential.helper= -c "credential.$ORIGIN.helper=$HELPER")
"""
_HELPER = r"""!f() { printf 'username=%s\npassword=%s\n' "${LOGIN%%:*}" "${LOGIN#*:}"; }; f"""
# Accepting an unknown host is safe: it never learns the key, and the commit's hash verifies what it sends.
_GIT_KEY = """\
keys=$(mktemp -d "$RUNNER_TEMP/keys.XXXXXX")
trap 'rm -rf "$keys"' EXIT
(umask 077 && printf '%s\\n' "$SECRET" | tr -d '\\r' >"$keys/key")
ssh="ssh -i '$keys/key' -o IdentitiesOnly=yes -o BatchMode=yes -o StrictHostKeyChecking=accept-new"
[ -z "$SECRET" ] || export GIT_SSH_COMMAND="$ssh -o 'UserKnownHostsFile=\\"$keys/hosts\\"'"
"""
# A shortened hash cannot be fetched by name.
_GIT = """\
export GIT_TERMINAL_PROMPT=0
git init --quiet
if git "${options[@]}" fetch --quiet --depth 1 -- "$URL" "$REF"; then
  REF=FETCH_HEAD
else
  git "${options[@]}" fetch --quiet --tags -- "$URL" '+refs/heads/*:refs/remotes/origin/*' || fail
fi
git checkout --quiet --detach "$REF"
"""
_FILE = """\
printf 'Authorization: Basic %s' "$(printf %s "$LOGIN" | base64 | tr -d '\\n')" |
  curl --fail --silent --show-error --location --retry 3 --header @- --output "$FILE" -- "$URL" || fail
"""
# A checkout's lock file also pins the build tools. Only `seatrial` is put on PATH, because the venv's Python would hide
# the Python of a stack that runs on the host.
_INSTALL = """\
work=$RUNNER_TEMP/seatrial-install
rm -rf "$work" && mkdir -p "$work/bin"
"$PYTHON" -m venv "$work/venv"
pip() { "$work/venv/bin/python" -m pip --quiet --disable-pip-version-check "$@"; }
if [ -f "$SOURCE/requirements.lock" ]; then
  lock=$(cd "$SOURCE" && pwd)/requirements.lock
  export PIP_CONSTRAINT="file://${lock// /%20}" PIP_BUILD_CONSTRAINT="file://${lock// /%20}"
fi
pip wheel --no-deps --wheel-dir "$work" -- "$SOURCE"
wheels=("$work"/*.whl)
"$PYTHON" -m zipfile -e "${wheels[0]}" "$work/unpacked"
lock=$work/unpacked/seatrial/requirements.lock
if [ ! -f "$lock" ]; then
  echo "::warning::This Seatrial is too old to carry a lock file, so its dependencies are the newest. Update it."
  lock=/dev/null
fi
pip install --constraint "$lock" -- "${wheels[0]}$EXTRAS"
ln -s "$work/venv/bin/seatrial" "$work/bin/"
echo "$work/bin" >>"$GITHUB_PATH"
"""


def _python_steps(preferred: str, setup_python: YamlMap) -> list[YamlMap]:
    """The steps that find a suitable Python, and fetch one only if the runner has none."""
    is_missing = expression("!steps.python.outputs.path")
    fetched = {"PYTHON": expression("steps.fetched-python.outputs.python-path")}
    return [
        {"name": "Find Python", "id": "python", "env": {"PYTHON": preferred}, "run": _FIND_PYTHON},
        {"name": "Fetch Python", "id": "fetched-python", "if": is_missing, **setup_python},
        {"name": "Find Python's library", "if": is_missing, "env": fetched, "run": _FIND_LIBRARY},
    ]


def _install_steps(source: InstallSource, secret: str | None) -> list[YamlMap]:
    """The steps that install `source` into a venv, with the versions in its lock file."""
    fragment = f"#{literal(source.fragment)}" if source.fragment else ""
    if source.ref:
        steps, location = [_fetch_commit(source, secret)], f"{_FETCHED}/{literal(source.subdirectory)}"
    elif secret:
        name = literal(urlsplit(source.location).path.rpartition("/")[2])
        steps = [_fetch(source, secret, {"FILE": name.replace("%2B", "+")}, _LOGIN + _FILE)]
        location = f"file://{_FETCHED}/{name}{fragment}"
    else:
        steps, location = [], literal(source.location) + fragment
    python = expression("steps.python.outputs.path || steps.fetched-python.outputs.python-path")
    variables = {"PYTHON": python, "SOURCE": location, "EXTRAS": source.extras}
    return [*steps, {"name": "Install Seatrial", "env": variables, "run": _INSTALL}]


def _fetch_commit(source: InstallSource, secret: str | None) -> YamlMap:
    variables, login = {"REF": literal(source.ref or "HEAD")}, ""
    if secret and source.scheme == "ssh":
        login = _GIT_KEY
    elif secret:
        variables |= {"ORIGIN": f"{source.scheme}://{urlsplit(source.location).netloc}", "HELPER": _HELPER}
        login = _LOGIN + _GIT_TOKEN
    return _fetch(source, secret, variables, f"options=()\n{login}{_GIT}")


def _fetch(source: InstallSource, secret: str | None, variables: dict[str, str], script: str) -> YamlMap:
    given = {"URL": literal(source.location), "FOLDER": _FETCHED, **variables}
    if secret:
        given["SECRET"] = expression(f"secrets.{secret}")
        given["ADVICE"] = f"Check the secret {secret}. A fork's pull request gets none, and needs a committed wheel."
    else:
        given["ADVICE"] = "If it is private, name a token or deploy key in github.install_secret."
    return {"name": "Fetch Seatrial", "env": given, "run": _START + script}


_PINS: dict[Action, tuple[str, str]] = {
    "checkout": ("de0fac2e4500dabe0009e67214ff5f5447ce83dd", "v6.0.2"),
    "upload-artifact": ("bbbca2ddaa5d8feaa63e36b76fdaad77386f024f", "v7.0.0"),
    "download-artifact": ("3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c", "v8.0.1"),
    "cache": ("27d5ce7f107fe9357f9df03efb73ab90386fccae", "v5.0.5"),
    "setup-python": ("a309ff8b426b58ec0e2a45f0f869d46889d02405", "v6.2.0"),
}
VERSIONS = {f"@{commit}": version for commit, version in _PINS.values()}
DIRECTORY = f"{expression('runner.temp')}/seatrial"
HISTORY = f"{DIRECTORY}/history"
TOKEN = {"GITHUB_TOKEN": expression("github.token")}
SHORT_MINUTES = 30

# GitHub finds a cache by the text of its path, and only a relative path is the same on every runner.
_CACHED = ".seatrial-history"
_TAKE_HISTORY = f"""\
mkdir -p {_CACHED} "$RUNNER_TEMP/seatrial"
mv {_CACHED} "$RUNNER_TEMP/seatrial/history"
"""


@dataclass(frozen=True)
class StepBuilder:
    settings: GitHub
    # The manifest's path within its repository.
    path: str
    # None if the runners must have Seatrial already.
    source: InstallSource | None
    # The access to GitHub's registry that the manifest's images need: none, read or write.
    packages: str
    contents: Contents

    @classmethod
    def of(cls, manifest: Manifest) -> "StepBuilder":
        path = literal(dir_in_repository(manifest.root) + manifest.path.name)
        written = manifest.github.install or own_origin()
        source = InstallSource.parse(written, posixpath.dirname(path)) if written else None
        packages = manifest.github.permissions.get("packages", _packages(manifest))
        return cls(manifest.github, path, source, packages, Contents.of(manifest.root))

    @property
    def name(self) -> str:
        stem = str(Path(self.path).with_suffix("")).removesuffix("seatrial")
        words = [word for word in re.findall(r"[A-Za-z0-9]+", stem) if word != "seatrial"]
        return self.settings.name or "-".join(["seatrial", *words])

    def permissions(self, *, may_push: bool = False) -> YamlMap | None:
        """The permissions of a job that uses registries. None if the workflow's own are enough."""
        packages = "read" if self.packages == "write" and not may_push else self.packages
        asked = {"id-token": self.settings.permissions.get("id-token", "none"), "packages": packages}
        more = {scope: level for scope, level in asked.items() if level != "none"}
        return {"contents": "read", **more} if more else None

    def uses(self, action: Action, inputs: YamlMap, *, part: str = "") -> YamlMap:
        ref = self.settings.actions.get(action, _PINS[action][0])
        return {"uses": f"actions/{action}{part}@{ref}", "with": inputs}

    def checkout(self, ref: str | None = None, *, depth: int | str | None = None, needed: str = ".") -> YamlMap:
        """The step that checks a commit out, with submodules and LFS files if the `needed` path has any."""
        inputs = {"ref": ref and expression(ref), "fetch-depth": depth, **self.contents.checkout_inputs(needed)}
        return self.uses("checkout", {**inputs, "persist-credentials": False})

    def install(self) -> list[YamlMap]:
        steps: list[YamlMap] = []
        if script := self.settings.before_install:
            named = [name for name in self.settings.secrets if re.search(rf"\b{name}\b", script)]
            steps.append({"name": "Prepare to install", "env": secret_variables(named) or None, "run": script})
        if self.source is None:
            return [*steps, {"name": "Find Seatrial", "run": _FIND_SEATRIAL}]
        setup = self.uses("setup-python", {"python-version": _FETCHED_PYTHON, "update-environment": False})
        steps += _python_steps(self.settings.python, setup)
        return steps + _install_steps(self.source, self.settings.install_secret)

    def install_alone(self, ref: str | None = None) -> list[YamlMap]:
        """The install steps for a job that needs no checkout unless Seatrial itself is in the repository."""
        if self.source and self.source.is_in_repository:
            return [self.checkout(ref, needed=self.source.location), *self.install()]
        return self.install()

    def before(self) -> list[YamlMap]:
        """The steps that log in to registries and run `github.before`."""
        script, steps = self.settings.before, list[YamlMap]()
        token = None if self.packages == "none" else {"GHCR_TOKEN": expression("github.token")}
        if script or token:
            steps.append({"name": "Keep logins to this job", "env": token, "run": "seatrial github login"})
        if script:
            steps.append({"name": "Prepare", "env": secret_variables(self.settings.secrets) or None, "run": script})
        return steps

    def download(self, pattern: str) -> YamlMap:
        return self.uses("download-artifact", {"pattern": pattern, "path": f"{DIRECTORY}/in", "merge-multiple": True})

    def upload(self, name: str, *, path: str = f"{DIRECTORY}/out", more: YamlMap | None = None) -> YamlMap:
        return self.uses("upload-artifact", {"name": name, "path": path, "include-hidden-files": True, **(more or {})})

    def restore_history(self) -> list[YamlMap]:
        """The steps that fetch the history from the cache. They first delete anything else that is in its place."""
        return [
            {"name": "Make room for history", "run": f"rm -rf {_CACHED}"},
            self._cache("restore"),
            {"name": "Take history out of the checkout", "run": _TAKE_HISTORY},
        ]

    def save_history(self) -> list[YamlMap]:
        return [
            {"name": "Put history back", "run": f'mv "$RUNNER_TEMP/seatrial/history" {_CACHED}'},
            self._cache("save"),
        ]

    def _cache(self, part: str) -> YamlMap:
        stem = f"history/{self.name}/"
        key = f"{stem}{expression('github.run_id')}-{expression('github.run_attempt')}"
        inputs = {"path": _CACHED, "key": key, "restore-keys": stem if part == "restore" else None}
        return self.uses("cache", inputs, part=f"/{part}")


def secret_variables(names: list[str]) -> dict[str, str]:
    return {name: expression(f"secrets.{name}") for name in names}


def only_if(condition: str, steps: list[YamlMap]) -> list[YamlMap]:
    """The steps, with `condition` added to any of their own."""
    guarded = []
    for step in steps:
        own = str(step.get("if", "")).strip().removeprefix("${{").removesuffix("}}").strip()
        rest = {key: value for key, value in step.items() if key != "if"}
        guarded.append({"if": f"{condition} && ({own})" if own else condition, **rest})
    return guarded


def _packages(manifest: Manifest) -> str:
    stacks = all_stacks(manifest)
    builds = [build.spec for build in manifest.builds]
    pushed: list[str | None] = [
        *(name for build in builds if build.push for name in (build.tag, *build.tags, *build.promote))
    ]
    pushed += [stack.setup_cache for stack in stacks]
    pulled = [*(stack.image for stack in stacks), *(build.base for build in builds)]
    pulled += [variant.spec.image for variant in manifest.suites] + [variant.spec.image for variant in manifest.recipes]
    pulled += [mirror for stack in stacks for mirror in stack.mirrors] + [m for build in builds for m in build.mirrors]
    for level, names in (("write", pushed), ("read", pulled)):
        if any(name and name.lower().partition("/")[0] == GHCR for name in names):
            return level
    return "none"
