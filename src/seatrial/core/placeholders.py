"""Fill in the `{name}` placeholders of a manifest's text.

Other braces, as in JSON or `${HOME}`, are left alone, and `{{name}}` gives `{name}`.
"""

import re
from collections.abc import Mapping

# These values are known only where and when a command starts, so a plan still holds their placeholders.
LATE_NAMES = frozenset({"port", "model_dir", "artifacts", "records", "python"})
ENV_PREFIX = "env."

_NAME = r"[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)?"
_PLACEHOLDER = re.compile(rf"\{{\{{({_NAME})\}}\}}|(?<!\$)\{{({_NAME})\}}")


def names_in(text: str) -> list[str]:
    return [match[2] for match in _PLACEHOLDER.finditer(text) if match[2]]


def is_late(name: str) -> bool:
    return name in LATE_NAMES or name.startswith(ENV_PREFIX)


def fill(text: str, values: Mapping[str, str]) -> str:
    """Replace the names in `values`, and leave all else for a later pass."""
    return _PLACEHOLDER.sub(lambda match: values.get(match[2], match[0]), text) if "{" in text else text


def finish(text: str, values: Mapping[str, str], environ: Mapping[str, str], *, unescape: bool = True) -> str:
    """Fill in all that is left: late names, `{env.NAME}` (empty when unset, as in a shell) and doubled braces."""

    def replace(match: re.Match[str]) -> str:
        if escaped := match[1]:
            return f"{{{escaped}}}" if unescape or is_late(escaped) else match[0]
        if match[2].startswith(ENV_PREFIX):
            return environ.get(match[2].removeprefix(ENV_PREFIX), "")
        return values.get(match[2], match[0])

    return _PLACEHOLDER.sub(replace, text)


def shell_command(script: str, values: Mapping[str, str]) -> list[str]:
    """Arguments that run a script in `sh`. Values travel beside the script, so none is ever read as shell code."""
    used: list[str] = []

    def replace(match: re.Match[str]) -> str:
        name = match[2]
        if not name or not (name in values or is_late(name)):
            return match[0]
        if name.startswith(ENV_PREFIX):
            variable = name.removeprefix(ENV_PREFIX)
        else:
            used.append(name)
            variable = f"seatrial_{len(used)}"
        quote = _open_quote(script[: match.start()])
        return {"": f'"${{{variable}}}"', '"': f"${{{variable}}}", "'": f"'\"${{{variable}}}\"'"}[quote]

    body = _PLACEHOLDER.sub(replace, script)
    preamble = "".join(f"seatrial_{number}=${{{number}}}; " for number in range(1, len(used) + 1))
    return ["sh", "-ec", preamble + body, "sh", *(values.get(name, f"{{{name}}}") for name in used)]


def script_of(argv: list[str]) -> str:
    """The script of a `shell_command` with its values in place, which is for reading and not for running."""
    _, _, script, _, *values = argv
    for number, value in enumerate(values, 1):
        script = script.replace(f"${{seatrial_{number}}}", value)
    return script


def _open_quote(script: str) -> str:
    """The quotation mark that is still open at the end of some shell text; a here-document acts as a double one."""
    quote, position = "", 0
    for match in re.finditer(r"""<<-?\s*(\w+)|(?<!\S)#|\\.|['"]""", script):
        token = match[0]
        if match.start() < position:
            continue
        if quote == "'":
            quote = "" if token.endswith("'") else quote
        elif token in ("'", '"'):
            if quote in ("", token):
                quote = "" if quote else token
        elif not quote and (match[1] or token == "#"):
            end = re.compile(rf"\n\s*{match[1]}\n" if match[1] else r"\n").search(script, match.end())
            if end is None:
                return '"' if match[1] and "\n" in script[match.end() :] else ""
            position = end.end()
    return quote
