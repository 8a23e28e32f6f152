"""A report as text, for the terminal."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.diagnostics import counted
from ..core.units import with_prefix
from .figures import Collective, Figures, RankClass

_SHOWN = 8


def aligned(rows: Sequence[Sequence[str]], indent: str = "  ") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [
        (indent + "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])).rstrip() for row in rows
    ]


def headline(report: Figures) -> dict[str, tuple[float, str]]:
    """The step is split for the least idle rank. Bytes and FLOPs are those of the rank that has the most."""
    return {
        "step time (estimate)": (report.step_seconds, "s"),
        "computing (estimate)": (report.compute_seconds, "s"),
        "exposed communication (estimate)": (report.communication_seconds, "s"),
        "idle time (estimate)": (report.idle_seconds, "s"),
        **({"tokens a second (estimate)": (report.tokens_per_second, "")} if report.tokens_per_second else {}),
        "MFU (estimate)": (100 * report.mfu, "%"),
        "peak memory": (report.peak_bytes, "B"),
        **({"pinned on the host": (report.host_bytes, "B")} if report.host_bytes else {}),
        "received": (report.recv_bytes, "B"),
        "computed": (report.flops, "FLOP"),
    }


def subtitle(report: Figures) -> str:
    ranks, cluster = sum(len(one.ranks) for one in report.classes), report.cluster
    work = f"{counted(ranks, 'rank')} of {cluster.name}, {counted(report.micro_batches, 'micro-batch')} a step"
    verdict = f"{'fits' if report.fits else 'does not fit'} in {with_prefix(cluster.memory, 'B')}"
    room = f", less {cluster.reserve:.0%} for the runtime" if cluster.reserve else ""
    return f"{work}; {verdict}{room}" + (f"; not priced: {', '.join(report.unpriced)}" if report.unpriced else "")


def _explained(one: RankClass, limit: int | None) -> list[str]:
    alike: dict[tuple[str, ...], list[Collective]] = {}
    for collective in one.collectives:
        key = (
            collective.kind,
            collective.axis,
            collective.tensor,
            collective.role,
            collective.cause,
            collective.source,
        )
        alike.setdefault(key if limit is None else key[:4], []).append(collective)
    groups = sorted(alike.values(), key=lambda group: -sum(c.bytes for c in group))
    lines: list[str] = []
    for group in groups[:limit]:
        first, count, size = group[0], sum(c.count for c in group), with_prefix(sum(c.bytes for c in group), "B")
        lines.append(f"  {count} x {first.kind} of {first.tensor} over {first.axis}, in {first.role}: {size}")
        reason = ", at ".join(filter(None, (first.cause, first.source)))
        if reason:
            lines.append(f"      first: {reason}" if len(group) > 1 else f"      {reason}")
        lines += [f"      because {annotation}" for annotation in first.annotations]
    left = len(groups) - len(groups[:limit])
    if left:
        lines.append(f"  and {left} more kinds; --all lists every collective")
    return lines


def _class_lines(one: RankClass, limit: int | None) -> list[str]:
    memory = [["memory", *one.at_peak, "total"]]
    memory.append(["at the peak", *(with_prefix(n, "B") for n in (*one.at_peak.values(), one.peak_bytes))])
    memory.append(["at most", *(with_prefix(n, "B") for n in one.most.values()), ""])
    times = zip(
        (one.compute_seconds, one.communication_seconds, one.idle_seconds),
        ("computing", "exposed communication", "idle"),
    )
    estimates = ", ".join(f"{with_prefix(seconds, 's')} {what}" for seconds, what in times)
    if one.host_bytes:
        estimates += f"; {with_prefix(one.offload_seconds, 's')} of the communication is with the host"
    axes = [[axis, str(total["count"]), with_prefix(total["bytes"], "B")] for axis, total in one.by_axis.items()]
    return [
        one.label,
        *aligned(memory),
        f"  the peak is at {one.peak_op}",
        f"  {with_prefix(one.flops, 'FLOP')}; an estimated {estimates}",
        *(
            ["", *aligned([["mesh axis", "collectives", "received"], *axes]), "", *_explained(one, limit)]
            if axes
            else []
        ),
    ]


def _printable(lines: Sequence[str]) -> str:
    """A name from a file must not steer the terminal."""
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def table(report: Figures, everything: bool = False) -> str:
    figures = [[name, with_prefix(*figure)] for name, figure in headline(report).items()]
    classes = [line for one in report.classes for line in ("", *_class_lines(one, None if everything else _SHOWN))]
    return _printable([f"{report.name}: {subtitle(report)}", *aligned(figures), *classes])


def comparison(first: Figures, second: Figures) -> str:
    rows = [["", first.name, second.name, "ratio"]]
    for name, a in headline(first).items():
        b = headline(second).get(name, (0, a[1]))
        rows.append([name, with_prefix(*a), with_prefix(*b), f"{b[0] / a[0]:.2f}" if a[0] else "-"])
    return _printable(aligned(rows, ""))
