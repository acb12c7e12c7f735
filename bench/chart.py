"""Draws the four scheduling workloads as bars."""

from collections.abc import Sequence

from bench.harness import Figure

_TITLES = {
    "burst": "500 requests at once: finishing time over the fleet's limit",
    "chats": "Long chats: seconds to the first token",
    "models": "4 models on 5 machines: mean seconds for an answer",
    "fairness": "Chatting behind a backlog: seconds to the first token",
}
_WIDTH, _HEIGHT, _ROW, _LABELS, _BARS = 440, 160, 23, 145, 230


def draw(figures: Sequence[Figure]) -> str:
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {2 * _WIDTH} {2 * _HEIGHT + 30}"'
        ' font-family="sans-serif" font-size="12" fill="#1f2933">',
        '<rect width="100%" height="100%" rx="8" fill="#fff"/>',
        f'<text x="16" y="{2 * _HEIGHT + 18}">Simulated backends. Shorter is better.</text>',
    ]
    for index, (workload, title) in enumerate(_TITLES.items()):
        left, top = 16 + index % 2 * _WIDTH, 26 + index // 2 * _HEIGHT
        parts.append(f'<text x="{left}" y="{top}" font-weight="bold">{title}</text>')
        bars = [each for each in figures if each.workload == workload and each.unit != "x"]
        for row, bar in enumerate(bars, 1):
            y, length = top + row * _ROW, _BARS * bar.value / max(each.value for each in bars)
            colour = "#0f766e" if bar.subject.startswith("Corral") else "#9aa5b1"
            parts += [
                f'<text x="{left}" y="{y}">{bar.subject}</text>',
                f'<rect x="{left + _LABELS}" y="{y - 12}" width="{length:.1f}" height="15"'
                f' fill="{colour}"/>',
                f'<text x="{left + _LABELS + length + 6:.0f}" y="{y}">{bar.value:.2f}</text>',
            ]
    return "\n".join([*parts, "</svg>\n"])
