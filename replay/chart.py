"""Draws each row's mean answer as bars."""

from collections.abc import Mapping

_COLOURS = {"leastconn": "#9aa5b1", "sticky": "#cbd2d9", "default": "#0f766e", "fastest": "#2dd4bf"}
_LABELS, _BARS, _BAR, _GAP = 190, 520, 11, 12


def draw(rows: Mapping[str, Mapping[str, float]]) -> str:
    pitch, longest = _BAR * len(_COLOURS) + _GAP, max(max(each.values()) for each in rows.values())
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 840 {50 + pitch * len(rows)}"'
        ' font-family="sans-serif" font-size="11" fill="#1f2933">',
        '<rect width="100%" height="100%" rx="8" fill="#fff"/>',
        '<text x="16" y="24" font-size="13" font-weight="bold">Mean seconds for an answer: public'
        " traffic on modelled machines. Shorter is better.</text>",
    ]
    for number, (row, seconds) in enumerate(rows.items()):
        top = 40 + number * pitch
        parts.append(f'<text x="16" y="{top + 2 * _BAR + 3}" font-size="12">{row}</text>')
        for place, (name, colour) in enumerate(_COLOURS.items()):
            y, width = top + place * _BAR, _BARS * seconds[name] / longest
            label = f"Corral, {name}" if name in ("default", "fastest") else name
            parts += [
                f'<rect x="{_LABELS}" y="{y}" width="{width:.0f}" height="10" fill="{colour}"/>',
                f'<text x="{_LABELS + width + 5:.0f}" y="{y + 9}">{seconds[name]:.1f} {label}',
                "</text>",
            ]
    return "\n".join([*parts, "</svg>\n"])
