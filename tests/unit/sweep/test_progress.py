"""Progress as the real tqdm draws it, on a clock that the test turns."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tqdm import tqdm

from orchestrator.job.lines import LineSplitter
from orchestrator.job.progress import ProgressCounter

ANY_BAR = r"(\d+)/\d+ \["


class Screen:
    def __init__(self, pattern=ANY_BAR):
        self.now_s = 0.0
        self.lines = LineSplitter()
        self.counter = ProgressCounter(pattern)

    def write(self, text):
        for heard in self.lines.feed(text.encode(), self.now_s):
            self.counter.hear(heard)

    def flush(self):
        pass

    def bar(self, total, **options):
        return tqdm(total=total, file=self, mininterval=0, miniters=1, ncols=200, **options)

    def step(self, bar, time_s=1.0):
        self.now_s += time_s
        bar.update()
        return self.counter.latest


def test_a_step_is_timed_when_it_is_drawn_and_not_when_the_next_one_is():
    screen = Screen()
    with screen.bar(100) as bar:
        assert screen.counter.has_matched and screen.counter.latest is None
        assert [screen.step(bar, time_s)[:2] for time_s in (5, 1, 3)] == [(5, 1), (6, 2), (9, 3)]
        assert screen.lines.last_lines(1)[0].startswith("3%|…| 3/100 [")


def test_a_log_line_that_redraws_the_bar_is_no_progress():
    screen = Screen()
    with screen.bar(100) as bar:
        first = screen.step(bar)
        screen.now_s += 0.7
        bar.write("{'loss': 0.4}", file=screen)
        bar.set_postfix(loss=0.4)
        bar.refresh()
        assert screen.counter.latest == first and screen.step(bar).stretch == first.stretch


def test_an_evaluation_breaks_the_stretch_and_its_steps_never_count_as_training():
    screen = Screen()
    with screen.bar(100) as training:
        before = screen.step(training)
        screen.counter.keep_to(before)
        with screen.bar(8, leave=False) as evaluation:
            assert {screen.step(evaluation) for _ in range(8)} == {before}
        after = screen.step(training)
        assert after.done == 2 and after.stretch != before.stretch
        assert screen.step(training).stretch == after.stretch


def test_nested_bars_give_stretches_of_the_inner_one():
    screen, seen = Screen(), []
    with screen.bar(3, desc="Epoch") as epochs:
        for _ in range(2):
            with screen.bar(4, leave=False) as batches:
                seen.append([screen.step(batches) for _ in range(4)])
            screen.step(epochs, 0)
    for epoch in seen:
        assert [(step.done, step.bar) for step in epoch] == [(1, 4), (2, 4), (3, 4), (4, 4)]
        assert len({step.stretch for step in epoch}) == 1
    assert seen[0][0].stretch != seen[1][0].stretch and sorted(screen.counter.totals) == [3, 4]


@pytest.mark.parametrize(("pattern", "counts"), [(ANY_BAR, False), (r"Loading.* (\d+)/", True)])
def test_loading_is_no_progress_unless_the_pattern_asks_for_it(pattern, counts):
    screen = Screen(pattern)
    with screen.bar(148, desc="Loading weights") as bar:
        assert (screen.step(bar) is not None) == counts


def test_a_line_that_a_buffer_cut_in_mid_number_waits_for_its_end():
    screen = Screen(r"step (\d+)")
    screen.write("step 1233\nstep 1234\nstep 1")
    first = screen.counter.latest
    screen.write("235\n")
    assert (first.done, screen.counter.latest.done, screen.counter.latest.stretch) == (1234, 1235, first.stretch)


def test_a_line_that_begins_with_its_newline_keeps_the_time_of_its_text():
    screen = Screen(r"step (\d+)")
    for step in (1, 2, 3):
        screen.now_s = step
        screen.write(f"\nstep {step}")
    assert screen.counter.latest[:2] == (2, 2)


@given(st.lists(st.sampled_from(["tick", "tick", " ", "\r", "\n", "\r\n", "ti", "x"]), max_size=20), st.data())
def test_each_match_counts_once_however_the_output_is_cut_up(pieces, data):
    text, screen = "".join(pieces), Screen("tick")
    cuts = sorted(data.draw(st.sets(st.integers(0, len(text)))) | {0, len(text)})
    finished = b""
    for start, end in zip(cuts, cuts[1:], strict=False):
        for heard in screen.lines.feed(text[start:end].encode(), 0.0):
            screen.counter.hear(heard)
            finished += heard.raw if heard.finished else b""
    finished += b"".join(heard.raw for heard in screen.lines.flush())
    latest = screen.counter.latest
    assert (latest.done if latest else 0) == text.count("tick") and finished == text.encode()
