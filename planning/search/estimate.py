"""What a step is estimated to cost, and that estimate for a whole lowered program."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from ...analysis.cost.cluster import Cluster
from ...analysis.cost.memory import groups_of, host_peak, memory_profile
from ...analysis.cost.timing import computing_of, play_traces, trace_of
from ...analysis.execution.matching import Meetings
from ...dialects.pir.module import inside, programs_of
from ..report import model_flops

# The host bounds a step if the device waits for it for this share of its computing.
HOST_BOUND_SHARE = 0.1


class Estimate(NamedTuple):
    """Estimates compare by their time first."""

    step_seconds: float
    peak_bytes: int
    model_flops: float = 0.0
    # What the rank's process groups take on top of the peak.
    reserved_bytes: int = 0
    # The seconds that the busiest rank computes, and those that it waits for its collectives.
    computing: float = 0.0
    communicating: float = 0.0
    is_host_bound: bool = False
    # The pinned memory of the fullest rank, and the part of `communicating` that is with the host.
    host_bytes: int = 0
    offloading: float = 0.0

    @property
    def needed_bytes(self) -> int:
        return self.peak_bytes + self.reserved_bytes

    @property
    def bound(self) -> str:
        """What the time goes to, as in `computing 80%, the bubble 15%`."""
        work = "computing"
        if self.is_host_bound:
            work = "the host"
        seconds = {
            work: self.computing,
            "communication": self.communicating - self.offloading,
            "offloading": self.offloading,
            "the bubble": self.step_seconds - self.computing - self.communicating,
        }
        largest_first = sorted(seconds, key=lambda name: -seconds[name])
        shares = {name: seconds[name] / self.step_seconds for name in largest_first}
        return ", ".join(f"{name} {share:.0%}" for name, share in shares.items() if share >= 0.05)


def estimate_of(ranks: ModuleOp, cluster: Cluster) -> Estimate:
    """These are the figures of `pir-report`."""
    computings = {program: computing_of(program) for program in programs_of(ranks)}
    meetings = Meetings(list(computings))
    traces = [trace_of(program, computing, cluster, meetings) for program, computing in computings.items()]
    timings = play_traces(traces, cluster)
    busiest = max(range(len(timings)), key=lambda index: timings[index].compute)
    return Estimate(
        step_seconds=max(timing.end for timing in timings),
        peak_bytes=max(memory_profile(inside(program), computing=own).peak for program, own in computings.items()),
        model_flops=sum(model_flops(program, own.execution) for program, own in computings.items()),
        reserved_bytes=max(groups_of(own.execution) for own in computings.values()) * cluster.group_reserve,
        computing=timings[busiest].compute,
        communicating=timings[busiest].communication,
        is_host_bound=traces[busiest].starved > HOST_BOUND_SHARE,
        host_bytes=max(host_peak(own.execution) for own in computings.values()),
        offloading=sum(timings[busiest].offloading.values()),
    )
