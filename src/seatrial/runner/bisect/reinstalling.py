"""Make the set-up step that installs an older version of a package from where the older stack got its packages."""

import re
import shlex
import tempfile
from operator import not_
from pathlib import Path

from seatrial.core.checkouts import check_out
from seatrial.core.placeholders import script_of
from seatrial.core.records.environment import Environment, Layer
from seatrial.planning.shell import code_of
from seatrial.planning.step_inputs import package_sources

_SECONDS = 3600.0
# A run stores its steps, so an address that spells out a password or a query is not copied into one.
_HAS_PASSWORD = re.compile(r"://(?!([^/:]*:)?\$(\{\w+\}|[A-Z\d_]+)@)[^/]*@|[?&][\w-]+=(?!\$)")


def install_step(name: str, version: str, old: Environment, root: Path) -> Layer:
    """Return a step that tries the sources of each pip command of a stack in turn, with that stack's files."""
    with tempfile.TemporaryDirectory(prefix="seatrial-") as directory:
        root = check_out(root, old.source, Path(directory)).root if old.source else root
        scripts = [script_of(layer.argv) for layer in old.layers]
        scripts += [code_of(root / old.build.dockerfile)] if old.build else []
        sources = [source for script in scripts for source in package_sources(script, root)]
    install = f'"$1" -m pip install --no-deps {shlex.quote(f"{name}=={version}")}'
    # The default index comes last, if the stack used it at all, as it may have another project of that name.
    tries = (_with_sources(install, _without_secrets(options)) for options in sorted(sources or [[]], key=not_))
    script = " || ".join(dict.fromkeys(tries))
    env = {key: value for key, value in old.env.items() if key.startswith("PIP_")}
    return Layer(
        name=name,
        argv=["sh", "-c", script, "sh", "{python}"],
        env=env | {key: own for one in old.layers for key, own in one.env.items()} | {"PIP_BREAK_SYSTEM_PACKAGES": "1"},
        inputs={file: found for layer in old.layers for file, found in layer.inputs.items()},
        named=[],
        source=old.source,
        timeout=_SECONDS,
    )


def _without_secrets(options: list[str]) -> list[str]:
    """Return the options that may be stored. The default index does not take the place of one that may not."""
    hidden = list(filter(_HAS_PASSWORD.search, options))
    no_index = ["--no-index"] if any(option.startswith("--index-url") for option in hidden) else []
    return [*no_index, *(option for option in options if option not in hidden)]


def _with_sources(install: str, options: list[str]) -> str:
    """Return a pip command that gets its addresses in variables, as anyone can read a command line."""
    plain, variables = [], dict[str, str]()
    for option in options:
        flag, _, value = option.partition("=")
        name = f"PIP_{flag[2:].upper().replace('-', '_')}"
        if "://" not in value and "$" not in value:
            plain.append(_quoted(option))
        else:
            variables[name] = value if flag == "--index-url" else f"{variables.get(name, f'${name}')} {value}"
    return " ".join([*(f"{name}={_quoted(value)}" for name, value in variables.items()), install, *plain])


def _quoted(word: str) -> str:
    """Quote a word so that the shell still fills in its variables."""
    return '"' + re.sub(r'["`\\]|\$(?=\()', r"\\\g<0>", word) + '"'
