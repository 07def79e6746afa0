"""What is learnt from bytecode and from syntax, with no kernel."""

import ast

import pytest

from mpnb.namespace import bytecode, syntax


def reads(source):
    return bytecode.reads_of(compile(source, "<cell>", "exec").co_consts[0])


def test_globals_are_found_in_nested_code_and_locals_are_not():
    found = reads(
        "def f(x):\n global n\n n = x.attribute\n return [lambda: rate * y for y in table]"
    )
    assert (found.names, found.stores) == ({"rate", "table"}, {"n"})


def test_a_formula_names_candidates_and_a_key_does_not():
    found = reads("def f(row): return row['data'], row.query('amount > @cutoff')")
    assert (found.candidates, found.queried) == ({"amount", "cutoff"}, {"cutoff"})


def test_only_an_eval_with_an_argument_is_a_query():
    assert not reads("def f(model): model.eval()").lookups
    assert reads("def f(frame, text): frame.eval(text)").lookups == {bytecode.QUERIES}


@pytest.mark.parametrize(
    ("source", "bound", "read"),
    [
        ("import os.path, json as j", {"os", "j"}, set()),
        ("a, *b = [x for x in c]", {"a", "b"}, {"x", "c"}),
        ("@cache\ndef f(x=default): return later", {"f"}, {"cache", "default"}),
        ("total += step", {"total"}, {"total", "step"}),
    ],
)
def test_names_of_a_statement(source, bound, read):
    [statement] = ast.parse(source).body
    assert (syntax.names_bound(statement), syntax.names_read_at_once(statement)) == (bound, read)
