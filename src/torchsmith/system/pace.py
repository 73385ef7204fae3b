"""How long a step has taken, and how long the rest will take."""

import time
from bisect import bisect_left

_SECONDS_BEFORE_A_GUESS = 10


class Pace:
    """Goes by the later half of the time so far, since a build starts with a burst of cached or trivial steps."""

    def __init__(self) -> None:
        self._samples: list[tuple[float, int]] = []

    def seconds_left(self, now: float, done: int, total: int) -> float | None:
        if not self._samples or done != self._samples[-1][1]:
            self._samples.append((now, done))
        start = self._samples[0][0]
        since, done_then = self._samples[max(0, bisect_left(self._samples, ((start + now) / 2, 0)) - 1)]
        if now - start < _SECONDS_BEFORE_A_GUESS or done <= done_then:
            return None
        return (total - done) * (now - since) / (done - done_then)


def spoken_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


class Stopwatch:
    def __init__(self) -> None:
        self.laps: dict[str, float] = {}
        self._last = time.monotonic()

    def lap(self, name: str) -> None:
        """Gives the time since the last lap to this name."""
        start, self._last = self._last, time.monotonic()
        self.laps[name] = self.laps.get(name, 0) + self._last - start
