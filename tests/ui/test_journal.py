"""When a finding is active, and that no tensor goes uncounted."""

import pytest

from mpnb.base import crossings, journal
from mpnb.base.host import Origin


@pytest.fixture(autouse=True)
def empty_journal(monkeypatch):
    monkeypatch.setattr(journal, "_findings", {})
    monkeypatch.setattr(crossings, "_cut", {})
    for name in ("_on_host", "_on_device"):
        monkeypatch.setattr(crossings, name, crossings._Table())


def report(code="stalled", text="text", **options):
    return journal.finding(code, text, "fix", show=False, **options)


def active():
    return [finding.message for finding in journal.findings() if finding.active]


def test_resolving_spares_other_subjects_and_what_was_seen_since():
    report(text="f", subject="f"), report(text="g", subject="g"), report(text="none")
    journal.resolve("f", before=journal.findings()[0].time)
    journal.resolve(None)
    assert active() == ["f", "g", "none"]
    journal.resolve("f")
    assert active() == ["g", "none"] and len(journal.findings()) == 3


def test_dismissed_finding_returns_only_after_it_has_ended():
    number = report(about=1, subject="f")
    journal.dismiss([number])
    report(about=1, subject="f")
    assert journal.findings() == []
    journal.resolve("f")
    assert report(text="again", about=1, subject="f") == number
    assert active() == ["again"]


def test_cell_that_runs_well_ends_only_what_it_no_longer_gives():
    first, other, second, third = Origin(), Origin(), Origin(), Origin()
    ended = journal.cell_began(first, "cell")
    report(text="fixed", origin=first), report(text="still", origin=first)
    report("state_not_sent", "lasting", origin=first)
    ended(True)
    journal.cell_began(other, "other cell")(True)
    journal.cell_began(second, "cell")(False)
    assert active() == ["fixed", "still", "lasting"]

    ended = journal.cell_began(third, "cell")
    report(text="still", origin=third)
    ended(True)
    assert active() == ["still", "lasting"]


def test_past_findings_are_forgotten_before_active_ones():
    report(text="old")
    for number in range(journal.MAX_FINDINGS + 5):
        report(about=number, subject=number)
        journal.resolve(number)
    assert active() == ["old"] and len(journal.findings()) == journal.MAX_FINDINGS


def send(owner, rest="", length=1, device="cpu"):
    route = "to_worker", device, device, "copy"
    crossings.record(crossings.Crossing(owner + rest, (length,), "uint8", length, *route, owner))


def test_every_crossing_is_in_a_row_or_said_to_be_cut():
    send("scale", device="cuda:0")
    for number in range(1500):
        send(f"name_{number}")
        send("batch", length=number)
        send("table", f"[{number}]", length=3)
    rows, cut = crossings.rows(), crossings.cuts()
    assert rows[0][0].path == "scale" and len(rows) == 1 + crossings.MAX_ROWS
    assert sum(row.path == "batch" for row, _ in rows) <= 8 and len(cut) <= 101
    assert sum(count for _, count in rows) + sum(each.count for each in cut) == 4501
    listed = sum(row.bytes * count for row, count in rows)
    assert listed + sum(each.bytes for each in cut) == 1 + 4 * 1500 + sum(range(1500))
