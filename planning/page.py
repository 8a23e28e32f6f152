"""A report as one self-contained HTML page. Every name goes through `tag`, which escapes it."""

from __future__ import annotations

import base64
import hashlib
import html
from collections.abc import Iterable, Sequence
from importlib import resources

from ..analysis.cost.memory import CATEGORIES
from ..core.units import with_prefix
from ..dialects.dist.mesh import Mesh, describe_ranks
from ..dialects.dist.placement import Shard
from ..dialects.dist.tensors import Spec
from ..dialects.dist.tiles import Box, tile
from .figures import Figures, RankClass
from .table import headline, subtitle

_MOST_LAYOUTS = 12
_MOST_CELLS = 256
_MOST_CHARTS = 8
_WIDTH = 640


class Markup(str):
    """Text that is HTML already."""


def tag(name: str, *content: object, **attributes: object) -> Markup:
    """An attribute `class_` is written `class`, and `data_key` as `data-key`."""
    opening = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"' for key, value in attributes.items()
    )
    parts = (part for item in content for part in (item if isinstance(item, list) else [item]))
    return Markup(
        f"<{name}{opening}>{''.join(p if isinstance(p, Markup) else html.escape(str(p)) for p in parts)}</{name}>"
    )


def _box(x: float, y: float, width: float, height: float, style: str, title: str, label: str = "") -> list[Markup]:
    rect = tag(
        "rect",
        tag("title", title),
        x=f"{x:.1f}",
        y=f"{y:.1f}",
        width=f"{width:.1f}",
        height=f"{height:.1f}",
        class_=style,
    )
    has_room = label and width >= 6.5 * len(label) + 2 and height >= 11
    return [rect, tag("text", label, x=f"{x + width / 2:.1f}", y=f"{y + height / 2 + 4:.1f}")] if has_room else [rect]


def _legend(names: Iterable[str]) -> Markup:
    return tag(
        "p",
        [tag("span", tag("i", class_=name), name.replace("_w", " (weights)")) for name in names],
        class_="legend",
    )


def _card(title: str, caption: str, shapes: list[Markup]) -> Markup:
    return tag(
        "figure",
        tag("svg", shapes, viewBox="0 0 160 100", role="img"),
        tag("figcaption", tag("b", title, title=title), caption),
    )


def _mesh_card(mesh: Mesh) -> Markup:
    columns = mesh.shape[-1]
    width, height = 160 / columns, 100 / (len(mesh.ranks) // columns)
    cells = enumerate(mesh.ranks if len(mesh.ranks) <= _MOST_CELLS else ())
    shapes = [
        s
        for i, rank in cells
        for s in _box(i % columns * width, i // columns * height, width, height, "rank", f"rank {rank}", str(rank))
    ]
    axes = " x ".join(f"{name}={size}" for name, size in zip(mesh.names, mesh.shape))
    return _card(
        f"mesh {axes}",
        f"ranks {describe_ranks(mesh.ranks)}",
        shapes or _box(0, 0, 160, 100, "rank", axes, f"{len(mesh.ranks)} ranks"),
    )


def _tiling_card(spec: Spec, names: Sequence[str]) -> Markup:
    """Two of the tensor's dimensions, the split ones first, with the ranks that hold each tile."""
    dist = spec.placed
    split = {p.dim for p in dist.placements if isinstance(p, Shard)}
    dims = sorted(sorted(range(spec.ndim), key=lambda dim: dim not in split)[:2])
    holders: dict[Box, list[int]] = {}
    for rank in dist.mesh.ranks:
        box = tile(spec.shape, dist, rank)
        holders.setdefault(((0, 1), (0, 1), *(box[dim] for dim in dims))[-2:], []).append(rank)
    rows, columns = (max(size, 1) for size in (1, 1, *(spec.shape[dim] for dim in dims))[-2:])
    shapes: list[Markup] = []
    for index, (((top, bottom), (left, right)), ranks) in enumerate(list(holders.items())[:_MOST_CELLS]):
        place = 160 * left / columns, 100 * top / rows, 160 * (right - left) / columns, 100 * (bottom - top) / rows
        shapes += _box(
            *place, f"tile{index % 4}", f"ranks {describe_ranks(ranks)}", describe_ranks(ranks).replace(" ", "")
        )
    return _card(f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else names[0], str(spec), shapes)


def _memory_chart(one: RankClass, highest: int) -> Markup:
    series = one.memory_over_time or [tuple(one.at_peak.values())]
    areas: list[Markup] = []
    for count in reversed(range(1, len(CATEGORIES) + 1)):
        heights = [110 - 108 * sum(held[:count]) / max(highest, 1) for held in series]
        steps = (f"{_WIDTH * (i + side) / len(series):.1f},{y:.1f}" for i, y in enumerate(heights) for side in (0, 1))
        areas.append(tag("polygon", points=f"0,110 {' '.join(steps)} {_WIDTH},110", class_=CATEGORIES[count - 1]))
    parts = ", ".join(f"{name} {with_prefix(size, 'B')}" for name, size in one.at_peak.items())
    caption = tag(
        "figcaption", tag("b", f"{one.label}: {with_prefix(one.peak_bytes, 'B')}"), f"{parts}; at {one.peak_op}"
    )
    return tag(
        "figure",
        tag("svg", areas, viewBox=f"0 0 {_WIDTH} 110", preserveAspectRatio="none", role="img"),
        caption,
        class_="memory",
    )


def _timeline(report: Figures) -> Markup:
    shapes: list[Markup] = []
    scale = (_WIDTH - 90) / (report.step_seconds or 1)
    for row, one in enumerate(report.classes):
        shapes.append(tag("text", one.label[:16], x=0, y=22 * row + 14, class_="row"))
        for job, start, end in one.timeline:
            kind = (
                "transfer"
                if job.name.startswith(("send", "recv"))
                else job.name.rstrip("0123456789").replace("main", "forward")
            )
            label = str(job.micro_batch) if report.micro_batches > 1 and kind != "optimizer" else job.name
            shapes += _box(
                90 + start * scale,
                22 * row,
                (end - start) * scale,
                20,
                kind,
                f"{job}: {with_prefix(end - start, 's')}",
                label,
            )
    return tag("svg", shapes, viewBox=f"0 0 {_WIDTH} {22 * len(report.classes)}", role="img", class_="timeline")


def _collectives(report: Figures) -> Markup:
    heads = ("ranks", "kind", "axis", "role", "tensor", "count", "received", "time (est.)", "why")
    rows: list[Markup] = []
    pairs = [(one, c) for one in report.classes for c in one.collectives]
    for one, c in sorted(pairs, key=lambda pair: -pair[1].bytes):
        numbers = (
            (c.count, str(c.count)),
            (c.bytes, with_prefix(c.bytes, "B")),
            (c.seconds, with_prefix(c.seconds, "s")),
        )
        why = tag(
            "td",
            c.cause,
            [tag("small", line) for line in (c.source, *(f"because {a}" for a in c.annotations)) if line],
        )
        words = [tag("td", text) for text in (describe_ranks(one.ranks), c.kind, c.axis, c.role, c.tensor)]
        rows.append(tag("tr", words, [tag("td", text, data_value=value) for value, text in numbers], why))
    head = tag("thead", tag("tr", [tag("th", tag("button", name)) for name in heads]))
    return tag("div", tag("table", head, tag("tbody", rows)), class_="scroll") if rows else tag("p", "There are none.")


def _sections(report: Figures, highest: int) -> list[Markup]:
    figures = [tag("div", tag("b", with_prefix(*figure)), name) for name, figure in headline(report).items()]
    # Stages repeat their layouts, so the first stage's picture stands for the others'.
    distinct = {(spec.plain, spec.placed.placements): spec for spec in reversed(report.layouts)}.values()
    layouts = sorted(distinct, key=lambda spec: (not spec.placed.is_split, -spec.nbytes * len(report.layouts[spec])))
    meshes = list(dict.fromkeys(spec.placed.mesh for spec in report.layouts))
    cards = [
        *map(_mesh_card, meshes[:_MOST_CHARTS]),
        *(_tiling_card(s, report.layouts[s]) for s in layouts[:_MOST_LAYOUTS]),
    ]
    fullest = sorted(sorted(report.classes, key=lambda one: -one.peak_bytes)[:_MOST_CHARTS], key=lambda one: one.ranks)
    return [
        tag("header", tag("h1", report.name), tag("p", subtitle(report)), tag("div", figures, class_="figures")),
        tag(
            "section",
            tag("h2", "Timeline (estimated)"),
            _legend(("forward", "backward", "backward_w", "optimizer", "transfer")),
            _timeline(report),
        ),
        tag(
            "section",
            tag("h2", "Memory over the step"),
            _legend(CATEGORIES),
            tag("div", [_memory_chart(one, highest) for one in fullest], class_="charts"),
        ),
        tag(
            "section",
            tag("h2", "Meshes and tiles"),
            tag("div", cards or ["One device holds everything."], class_="cards"),
        ),
        tag("section", tag("h2", "Collectives"), _collectives(report)),
    ]


def page(reports: Sequence[Figures]) -> str:
    highest = max(report.peak_bytes for report in reports)
    side_by_side = [section for row in zip(*(_sections(report, highest) for report in reports)) for section in row]
    style, script = (
        resources.files(__package__ or "").joinpath(f"report.{kind}").read_text("utf-8") for kind in ("css", "js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    metas = Markup(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
    )
    head = tag(
        "head",
        metas,
        tag("title", "pir-report: " + " and ".join(r.name for r in reports)),
        tag("style", Markup(style)),
    )
    body = tag("body", tag("main", side_by_side, class_=f"columns{len(reports)}"), tag("script", Markup(script)))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"
