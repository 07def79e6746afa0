"""Gives the code that each magic becomes in a script.

Text from the notebook goes into a call of `mpnb.script` only as a string literal.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable

from IPython.core.error import UsageError

from mpnb.background.compiling import parse_names
from mpnb.checkpoints import arguments as checkpoint_arguments
from mpnb.ipython import spawn_safe
from mpnb.ipython.config import check_name

# Each of these cell magics becomes a call at the top of its cell, and lasts until the cell ends.
WHOLE_CELL_MAGICS = "spawn_safe", "single_process", "checkpoint", "cluster"
_SHELL_ALIASES = "ls", "cat", "cp", "mv", "rm", "mkdir", "rmdir"
_TIMEIT = re.compile(r"(?s)((?:-[nr] ?\d+(?:\s+|$))*)(.*)")
_PAGE_SETTINGS = re.compile(r"(InlineBackend|Completer|IPCompleter)\.")


class CannotExport(Exception):
    """The cell has no equivalent in a script. The message follows the cell's number."""


class NotNeeded(Exception):
    """The magic serves only someone who is working in the notebook, so it becomes a comment."""


def literal(text: str) -> str:
    """Return a string literal for the text, in double or triple quotes if it needs no escapes."""
    if not re.search(r'["\\]', text) and text.replace("\n", "").isprintable():
        return f'"""\\\n{text}"""' if "\n" in text else f'"{text}"'
    return repr(text)


def _call(function: str, *texts: str, **options: object) -> str:
    """Return the code for a call of a function of `mpnb.script`."""
    arguments = [*map(literal, texts), *(f"{name}={value}" for name, value in options.items())]
    return f"mpnb.script.{function}({', '.join(arguments)})"


def _if_given(line: str) -> list[str]:
    """Return the text as a list of one argument, or of none if it is empty."""
    return [line] if line else []


def _no_options(magic: str, line: str) -> str:
    """Return the magic's arguments, or refuse them if they begin with an option."""
    if re.match(r"--?[a-zA-Z0-9]", line):
        raise CannotExport(f"`{magic}` cannot be exported with the option {line.split()[0]}")
    return line


def _extension(magic: str, line: str) -> str:
    name = line.partition("#")[0].strip()
    if name == "autoreload":
        raise NotNeeded
    if name != "mpnb":
        raise CannotExport(f"`%{magic} {name}` needs IPython")
    return _call("unload") if magic == "unload_ext" else "mpnb.enable()"


def _config(line: str) -> str:
    if _PAGE_SETTINGS.match(line):
        raise NotNeeded
    match ast.parse(line).body:
        case [ast.Assign([ast.Attribute(ast.Name("Mpnb"), name)], value)]:
            try:
                check_name(name)
            except TypeError as error:
                raise CannotExport(str(error)) from None
            return f"mpnb.enable({name}={ast.get_source_segment(line, value)})"
    raise CannotExport(f"`%config {line}` needs IPython")


def _mpnb(line: str) -> str:
    if line.split()[:1] == ["debug"]:
        raise CannotExport("`%mpnb debug` needs IPython's debugger")
    return _call("command", *_if_given(line))


def _cd(line: str) -> str:
    if quiet := re.match(r"-q\s+", line):
        return _call("cd", _no_options("%cd", line[quiet.end() :]), quiet=True)
    return _call("cd", *_if_given(_no_options("%cd", line)))


def _timeit(magic: str, line: str, body: str | None = None) -> str:
    """Translate `%timeit` or `%%timeit`. If there is a body, the line is the set-up code."""
    found = _TIMEIT.fullmatch(line)
    assert found
    names = {"n": "number", "r": "repeat"}
    options = {names[flag]: int(count) for flag, count in re.findall(r"-(\w) ?(\d+)", found[1])}
    code = [*_if_given(body or ""), *_if_given(_no_options(magic, found[2]))]
    for part in code:
        ast.parse(part)
    return _call("timeit", *code, **options)


def _not_needed(_line: str) -> str:
    raise NotNeeded


def _aimport(line: str) -> str:
    if not line or "-" in line:
        raise NotNeeded
    return f"import {line}"


def _matplotlib(line: str) -> str:
    arguments = _no_options("%matplotlib", line.partition("#")[0])
    return _call("matplotlib", *arguments.split())


_LINE_MAGICS: dict[str, Callable[[str], str]] = {
    "mpnb": _mpnb,
    "config": _config,
    "cd": _cd,
    "pwd": lambda _: '__import__("os").getcwd()',
    "env": lambda line: _call("env", *_if_given(line)),
    "set_env": lambda line: _call("env", line),
    "matplotlib": _matplotlib,
    "pip": lambda line: _call("pip", line),
    "sx": lambda line: _call("shell_output", line),
    "timeit": lambda line: _timeit("%timeit", line),
    "autoreload": _not_needed,
    "aimport": _aimport,
}


def line_magic(name: str, line: str) -> str:
    """Return the code for `%name line`, or raise `CannotExport` or `NotNeeded`."""
    line = line.strip()
    if name in ("load_ext", "reload_ext", "unload_ext"):
        return _extension(name, line)
    if name in _SHELL_ALIASES:
        return shell(f"{name} {line}".strip())
    if name in ("pinfo", "pinfo2"):
        raise CannotExport(f"`{line}?` needs IPython")
    if name not in _LINE_MAGICS:
        raise CannotExport(f"`%{name}` needs IPython")
    return _LINE_MAGICS[name](line)


def shell(command: str, *, keeps_output: bool = False) -> str:
    return _call("shell_output" if keeps_output else "shell", command)


def _checkpoint_line(line: str) -> str:
    """Return the arguments of `%%checkpoint`, or refuse them."""
    if not re.search(r"[{$]", line):  # Otherwise they are known only when the script runs.
        try:
            checkpoint_arguments.parse(line)
        except ValueError as error:
            raise CannotExport(str(error)) from None
    return line.strip()


def background(line: str, code: str, checkpoint_line: str | None) -> str:
    """Return the call for a `%%background` cell, whose body is this Python code."""
    try:
        names = " ".join(parse_names(line))
    except ValueError as error:
        raise CannotExport(str(error)) from None
    body = repr(f"{code}\n")
    if re.sub(r"[\n\t]", "", code).isprintable():  # It keeps its lines, to be read and edited.
        escaped = code.replace("\\", "\\\\").replace('"""', r"\"\"\"")
        body = f'"""\\\n{escaped}\n"""'
    arguments = [literal(names), body]
    if checkpoint_line is not None:
        arguments.append(f"checkpoint={literal(_checkpoint_line(checkpoint_line))}")
    return f"mpnb.script.background({', '.join(arguments)})"


def cell_magic(name: str, line: str, body: str) -> tuple[str, bool]:
    """Return the code for `%%name line`, and whether the body must follow it as Python.

    If the code ends in a colon, the body is to be indented under it.
    """
    line, words = line.strip(), line.partition("#")[0].split()
    if name == "checkpoint":
        return _call(name, _checkpoint_line(line)), True
    if name == "cluster":
        return _call(name, *_if_given(line)), True
    if name in WHOLE_CELL_MAGICS:
        if name == "single_process" and line:
            raise CannotExport("`%%single_process` takes no arguments")
        try:
            spawn_safe.parse(line)
        except UsageError as error:
            raise CannotExport(str(error)) from None
        return _call(name, *_if_given(line)), True
    if name == "time" and not words:
        return f"with {_call('time')}:", True
    if name == "capture":
        streams = {s: False for s in ("stdout", "stderr") if f"--no-{s}" in words}
        names = [w for w in words if w not in ("--no-stdout", "--no-stderr", "--no-display")]
        if len(names) < 2 and all(map(str.isidentifier, names)):
            target = f" as {names[0]}" if names else ""
            return f"with {_call('capture', **streams)}{target}:", True
    if name == "timeit":
        return _timeit("%%timeit", line, body), False
    if name in ("writefile", "file"):
        file, appends = re.subn(r"(?:^|\s+)(?:-a|--append)(?:\s+|$)", "", line)
        options = {"append": True} if appends else {}
        return _call("writefile", _no_options("%%writefile", file), body, **options), False
    if name in ("bash", "sh") and not words:
        return _call("run_with", name, body), False
    magic = f"%%{name} {line}".strip()
    raise CannotExport(f"`{magic}` needs IPython")
