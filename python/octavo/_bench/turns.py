"""Times calls in short turns, so that a machine whose speed drifts treats them alike."""

import time
from collections.abc import Callable, Iterable, Sequence
from statistics import median

# The seconds that a call took in each round.
Rounds = tuple[float, ...]

_TURN_SECONDS = 0.005
ROUND_SECONDS = 0.03
_TRIAL_ROUNDS = 7


def ratio(above: Sequence[float], below: Sequence[float]) -> float:
    """The median of the rounds' ratios: drift cancels within a round, and a stall is outvoted."""
    return median(a / b for a, b in zip(above, below, strict=True))


class Timer:
    """Keeps a call's mean time in each round."""

    def __init__(self, call: Callable[[], object]) -> None:
        self._call = call
        self.rounds: Rounds = ()
        self.elapsed, self._calls = 0.0, 0

    def take_turn(self) -> None:
        start = time.perf_counter()
        while (elapsed := time.perf_counter() - start) < _TURN_SECONDS:
            self._call()
            self._calls += 1
        self.elapsed += elapsed

    def end_round(self) -> None:
        self.rounds += (self.elapsed / self._calls,)
        self.elapsed, self._calls = 0.0, 0


def play_round(timers: Sequence[Timer], seconds: float = ROUND_SECONDS) -> None:
    """The timers take turns until each has run for `seconds`."""
    while waiting := [timer for timer in timers if timer.elapsed < seconds]:
        for timer in waiting:
            timer.take_turn()
    for timer in timers:
        timer.end_round()


def fastest(ways: Iterable[Callable[[], object]]) -> Callable[[], object]:
    """Chooses in a trial of its own, since the best in the timed rounds would be the luckiest."""
    timers = {Timer(way): way for way in ways}
    for _ in range(_TRIAL_ROUNDS):
        play_round(list(timers), _TURN_SECONDS)
    return timers[min(timers, key=lambda timer: median(timer.rounds))]
