"""Measuring in a child process, so that a case that crashes or hangs is only a record."""

from shark.bundle.cases import Contest, Outcome
from shark.bundle.measure import measure
from shark.child import Child, ChildFailure
from shark.runtime.devices import Device


class Worker:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.child = Child({"OPENBLAS_NUM_THREADS": "1"})  # Its idle threads would spin beside the timings.

    def measure(self, contest: Contest) -> list[Outcome]:
        """Outcomes in the order of the cases. If the case that the others are checked against fails, only its own."""
        done: dict[str, Outcome] = {}
        while (rest := contest.without(set(done))).cases and (contest.expected or contest.cases[0].name not in done):
            try:
                done |= {o.name: o for o in self.child.call(measure, rest, self._device, timeout_s=contest.timeout_s)}
                break
            except ChildFailure as failure:
                name = failure.stage or rest.cases[0].name
                done[name] = Outcome(name, failure.status, message=str(failure))
        return [done[case.name] for case in contest.cases if case.name in done]

    def close(self) -> None:
        self.child.close()
