import io
from itertools import count
from types import SimpleNamespace

from rich.console import Console

from ganaudit.cli import console


def test_log_file_gets_a_periodic_line_with_the_remaining_time(monkeypatch):
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=count(0, 15).__next__))
    log = io.StringIO()
    with console.ConsoleProgress(Console(file=log)).track_task(
        "Reading [bold]\x1b", 10
    ) as advance_task:
        for _ in range(3):
            advance_task(1)
    assert log.getvalue() == "Reading [bold]\\x1b: 2 of 10, 2:00 left\n"


def test_many_short_tasks_still_produce_a_log_line(monkeypatch):
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=count(0, 8).__next__))
    progress = console.ConsoleProgress(Console(file=(log := io.StringIO())))
    for title in "abc":
        with progress.track_task(title, 300) as advance_task:
            advance_task(1)
    assert log.getvalue() == "c: 1 of 300\n"


def test_terminal_gets_a_bar_for_each_active_task():
    screen = io.StringIO()
    progress = console.ConsoleProgress(Console(file=screen, force_terminal=True, width=80))
    with progress.track_task("Measuring runs", 5), progress.track_task("Reading seed0", 2000):
        pass
    assert all(text in screen.getvalue() for text in ["Measuring runs", "Reading seed0", "0/2000"])
