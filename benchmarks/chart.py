"""Bars of rebuild times, as SVG."""

from collections.abc import Mapping
from html import escape

_COLOURS = ("#9aa5b1", "#5f87b3", "#e8590c", "#f59f00")
_LEFT, _LONGEST, _BAR, _GAP, _TOP = 90, 560, 16, 12, 56


def bar_chart(title: str, groups: Mapping[str, Mapping[str, float]]) -> str:
    """Each group has the seconds of the same four builders."""
    scale = _LONGEST / max(seconds for group in groups.values() for seconds in group.values())
    shapes = [f'<text x="12" y="22" font-weight="bold">{escape(title)}</text>']
    left = 12
    for name, colour in zip(next(iter(groups.values())), _COLOURS, strict=True):
        shapes.append(f'<rect x="{left}" y="33" width="11" height="11" fill="{colour}"/>')
        shapes.append(f'<text x="{left + 16}" y="43">{escape(name)}</text>')
        left += 28 + 7 * len(name)
    top = _TOP
    for name, group in groups.items():
        shapes.append(f'<text x="{_LEFT - 8}" y="{top + 36}" text-anchor="end">{escape(name)}</text>')
        for seconds, colour in zip(group.values(), _COLOURS, strict=True):
            width = round(seconds * scale)
            shapes.append(f'<rect x="{_LEFT}" y="{top}" width="{width}" height="{_BAR - 2}" fill="{colour}"/>')
            shapes.append(f'<text x="{_LEFT + width + 5}" y="{top + 12}">{seconds:.1f} s</text>')
            top += _BAR
        top += _GAP
    size = f'width="{_LEFT + _LONGEST + 60}" height="{top}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#1f2933">'
    return "\n".join([start, f'<rect {size} fill="white"/>', *shapes, "</svg>", ""])
