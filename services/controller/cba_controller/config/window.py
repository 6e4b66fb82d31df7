"""A span of wall-clock time that comes back every day, or on some days of the week."""

import re
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, tzinfo

from cba_shared.text import quoted

EVERY_DAY = frozenset(range(7))
DAY_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_NAMED_SPANS = {"weekday": "mon-fri", "weekend": "sat-sun"} | dict.fromkeys(
    ("daily", "day", "everyday"), "mon-sun"
)
_FILLERS = ("and", "on", "every", "from")
_RANGE = re.compile(r" ?(?:[-\N{EN DASH}\N{EM DASH}]|\.\.| (?:to|through|thru|until) ) ?", re.IGNORECASE)
_TYPED_TIME = r"(\d+(?::\d+)?(?: ?[ap]\.?m\b\.?)?)"
_TWO_TIMES = re.compile(f"{_TYPED_TIME}-{_TYPED_TIME}", re.IGNORECASE)
_WHOLE_HOUR = re.compile(r"^(\d+)(?= ?[ap])", re.IGNORECASE)
_TIME = re.compile(r"(\d{1,2}):(\d{2})\s*(?:([ap])\.?m\.?)?", re.IGNORECASE)


def parse_time_of_day(text: str) -> time:
    """Parses a time such as `02:01 AM`, `2:01 am`, `2:01AM` or `14:01`."""
    if match := _TIME.fullmatch(text.strip()):
        hour, minute, half = int(match[1]), int(match[2]), (match[3] or "").lower()
        if minute < 60 and hour <= (12 if half else 23):
            return time(hour % 12 + 12 * (half == "p") if half else hour, minute)
    raise ValueError(f"{quoted(text)} is not a time of day like 02:01 AM or 14:01")


def parse_days(text: str) -> frozenset[int]:
    """Parses days such as `Mon-Fri`, `sat, sun`, `Saturdays and Sundays` or `weekdays`. Monday is 0."""
    days: set[int] = set()
    for span in re.findall(r"[^\s,;/&+]+", _dashed(text.lower()).replace(".", "")):
        if span in _FILLERS:
            continue
        first, dash, last = _NAMED_SPANS.get(span.removesuffix("s"), span).partition("-")
        start, end = _day(first), _day(last if dash else first)
        days.update((start + offset) % 7 for offset in range((end - start) % 7 + 1))
    return frozenset(days)


def _dashed(text: str) -> str:
    """Writes each range with a bare hyphen."""
    return _RANGE.sub("-", " ".join(text.split()))


def _day(name: str) -> int:
    for number, full in enumerate(DAY_NAMES):
        if len(stem := name.removesuffix("s")) >= 2 and full.startswith(stem):
            return number
    raise ValueError(f"{quoted(name)} is not a day: write names, as in Mon-Fri or Sat,Sun")


def split_days(text: str) -> tuple[frozenset[int] | None, str]:
    """Parses the days, if any, that a text such as `Sat,Sun 02:00` begins with. Returns the rest too."""
    words = re.split(r"\d", text, maxsplit=1)[0]
    return parse_days(words) or None, text[len(words) :]


def parse_window(text: str) -> tuple[frozenset[int] | None, time, time]:
    """Parses days, two times, or both, as in `Mon-Fri 22:00-06:00`. With no days, they are None."""
    words = _dashed(text)
    times = _TWO_TIMES.search(words)
    words = _TWO_TIMES.sub(" ", words, count=1)
    if re.search(r"\d", words) or (not (days := parse_days(words)) and not times):
        raise ValueError(f"{quoted(text)} is not days, two times of day, or both, as in 'Fri 22:00-06:00'")
    opens, closes = map(_typed_time, times.groups()) if times else (time(0), time(0))
    return days or None, opens, closes


def _typed_time(text: str) -> time:
    """Also takes `24:00` and `2am`, which an annotation may not hold."""
    return time(0) if text == "24:00" else parse_time_of_day(_WHOLE_HOUR.sub(r"\1:00", text))


def format_days(days: frozenset[int]) -> str:
    return ",".join(DAY_NAMES[day][:3].title() for day in sorted(days))


@dataclass(frozen=True, slots=True)
class Window:
    """A daily span of time in a time zone.

    It may run past midnight, and then belongs to the day on which it opened. Equal ends make a whole day.
    """

    opens: time
    closes: time
    zone: tzinfo
    days: frozenset[int] = EVERY_DAY
    """Monday is 0."""

    def __str__(self) -> str:
        days = "" if self.days == EVERY_DAY else f"{format_days(self.days)} "
        whole_days = days and self.opens == self.closes == time(0)
        return days + ("" if whole_days else f"{self.opens:%H:%M}-{self.closes:%H:%M} ") + str(self.zone)

    def contains(self, now: float) -> bool:
        return self._current_or_next(now)[0] <= now

    def next_change(self, now: float) -> float:
        """Returns when the window closes if it is open, else when it opens."""
        start, end = self._current_or_next(now)
        return end if start <= now else start

    def _current_or_next(self, now: float) -> tuple[float, float]:
        today = datetime.fromtimestamp(now, self.zone).date()
        days = (today + timedelta(days=offset) for offset in range(-1, 9))
        return next(span for day in days if day.weekday() in self.days and now < (span := self._span(day))[1])

    def _span(self, day: date) -> tuple[float, float]:
        opens = datetime.combine(day, self.opens, self.zone)
        closes = datetime.combine(day + timedelta(days=self.closes <= self.opens), self.closes, self.zone)
        start, end = opens.timestamp(), closes.timestamp()
        # An opening time that the clocks skip falls an hour later, and the window keeps its length.
        if start > opens.replace(fold=1).timestamp():
            return start, start + (closes - opens).total_seconds()
        return start, end
