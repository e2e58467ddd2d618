"""The timer, on a clock that the test moves."""

import types

import pytest

from toolkit.engine.step import timing


@pytest.mark.parametrize(("waiting", "warnings"), [(0.02, 0), (0.06, 1)])
def test_a_slow_loader_is_named_once(monkeypatch, caplog, waiting, warnings):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(timing, "time", clock)
    timer = timing.StepTimer(batch_size=50, num_workers=2)
    for _ in range(400):
        started, clock.now = clock.now, clock.now + 0.1
        timer.add(started, started + waiting)
    assert timer.pop_row(steps_left=30) == pytest.approx(
        {"time/step": 0.1, "time/data": waiting, "time/images_per_s": 500, "time/eta": 3}
    )
    assert caplog.text.count("60% of each step waits for data") == len(caplog.records) == warnings


def test_a_pause_is_no_part_of_a_step(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(timing, "time", clock)
    timer = timing.StepTimer(batch_size=50, num_workers=2)
    for _ in range(3):
        started = timer.now()
        with timer.paused():
            clock.now += 7
        clock.now += 1
        timer.add(started, started)
    assert timer.pop_row(steps_left=0)["time/step"] == 1
