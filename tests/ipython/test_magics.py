"""Finding one's way in `%mpnb`, and from an error to the debugger."""

import re

import pytest

from tests.front_end import run
from tests.kernel import METHODS, TIMEOUT

COMMANDS = [
    "status",
    "method",
    "single",
    "why",
    "stacks",
    "stop",
    "wait",
    "debug",
    "tune",
    "doctor",
    "help",
]
PLUMBING = r"mpnb[/\\]\w+[/\\]\w+\.py|pool\.py|hidden"


def completions(kernel, code):
    reply = kernel.client.complete(code, reply=True, timeout=TIMEOUT)["content"]
    return {code[: reply["cursor_start"]] + match for match in reply["matches"]}


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("%mpnb ", COMMANDS),
        ("%mpnb st", ["status", "stacks", "stop"]),
        ("%mpnb single ", ["single on", "single off"]),
        ("%mpnb method ", [f"method {name}" for name in METHODS]),
        ("%mpnb method sp", ["method spawn"]),
        ("%mpnb doctor --f", ["doctor --full"]),
        ("%mpnb why KERN", ["why KERNEL"]),
    ],
)
def test_tab_completes(shared, typed, offered):
    assert completions(shared, typed) == {f"%mpnb {line}" for line in offered}


def test_help_lists_every_command_and_a_slip_gets_the_nearest(shared):
    assert re.findall(r"(?m)^%mpnb (\w+)", shared.run("%mpnb help").output) == COMMANDS
    assert "Did you mean 'status'?" in shared.fail("%mpnb stauts").error
    assert "Did you mean" not in shared.fail("%mpnb xyzzy").error
    assert "Did you mean 'spawn'?" in shared.fail("%mpnb method spwan").error


def test_errors_lead_to_the_latest_failure(kernel):
    kernel.run("def parse(text):\n    return int(text)\npool = mp.Pool(1)")
    assert "%mpnb debug" not in kernel.fail("error_of(pool.map, parse, 'a'); 1 / 0").traceback
    first = kernel.fail("pool.map(parse, '1bc', 1)").traceback
    assert "run %mpnb debug" in first
    assert "return int(text)" in first
    assert not re.search(PLUMBING, first)
    in_kernel = kernel.fail("%%single_process\npool.map(parse, 'z')").traceback
    assert not re.search(PLUMBING, in_kernel)
    second = kernel.fail("pool.map(parse, '1de', 1)").traceback
    assert "%mpnb debug" not in second
    screen = run(kernel, "%mpnb debug", "p text * 2", "q")
    assert re.search(
        r"latest failure again in the kernel: parse\('d'\) from cell \d", screen.output
    )
    assert "'dd'" in screen.output
    assert not re.search(PLUMBING, screen.traceback)
    kernel.run("process = mp.Process(target=parse, args='f'); process.start(); process.join()")
    assert "cannot be run again" in kernel.fail("%mpnb debug").error
