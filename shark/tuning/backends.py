"""Where trials run: on this machine's device, or on a Ray cluster's."""

import os
import warnings
from collections.abc import Sequence
from typing import Any, Protocol

from shark.bundle.cases import Contest, Outcome
from shark.bundle.worker import Worker
from shark.errors import DeviceError, SharkError
from shark.runtime.devices import Device
from shark.targets import Target

_ATTEMPTS = 4


class Backend(Protocol):
    device: Device
    target: Target
    hardware: str

    @property
    def lanes(self) -> int:
        """How many contests can be timed at once without disturbing each other."""

    def measure(self, contests: Sequence[Contest]) -> list[list[Outcome]]: ...

    def close(self) -> None: ...


class Local:
    lanes = 1

    def __init__(self, device: str, threads: int | None, arch: str | None) -> None:
        self.device = Device.parse(device, threads)
        self.target, self.hardware = self.device.target(arch), self.device.hardware
        self.device.require(self.target)
        self._worker = Worker(self.device)

    def describe(self) -> tuple[Device, Target, str]:
        return self.device, self.target, self.hardware

    def measure(self, contests: Sequence[Contest]) -> list[list[Outcome]]:
        return [self._worker.measure(contest) for contest in contests]

    def close(self) -> None:
        self._worker.close()


class _RemoteDevice:
    """A Ray actor. It runs one call at a time, and there is one for each device, whoever is tuning."""

    def __init__(self) -> None:
        self._backends: dict[tuple[Any, ...], Local] = {}

    def describe(self, *arguments: Any) -> tuple[Device, Target, str]:
        return Local(*arguments).describe()

    def measure(self, arguments: tuple[Any, ...], contest: Contest) -> list[Outcome]:
        if arguments not in self._backends:
            self._backends[arguments] = Local(*arguments)
        return self._backends[arguments].measure([contest])[0]


class Cluster:
    def __init__(self, address: str, device: str, threads: int | None, arch: str | None) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ModuleNotFoundError as error:
            raise SharkError("Tuning on a cluster needs Ray. Install shark's `ray` extra.") from error
        self._ray, self._arguments, self._connected = ray, (device, threads, arch), not ray.is_initialized()
        try:
            if self._connected:
                ray.init(address=address, log_to_driver=False, logging_level="error")
        except (ConnectionError, ValueError) as error:
            raise SharkError(f"Cannot reach a Ray cluster at {address}: {error}") from error
        found, problems = [], []
        # Ray's nodes on one host share its devices.
        for host, node in {node["NodeManagerAddress"]: node for node in ray.nodes() if node["Alive"]}.items():
            actor = (
                ray.remote(_RemoteDevice)
                .options(
                    name=f"{host} {Device.parse(device)}",
                    namespace="shark",
                    get_if_exists=True,
                    num_cpus=0,
                    max_restarts=-1,
                    resources={f"node:{node['NodeManagerAddress']}": 0.001},
                    runtime_env={"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}},
                )
                .remote()
            )
            try:
                found.append((ray.get(actor.describe.remote(*self._arguments), timeout=120), actor))
            except ray.exceptions.RayError as error:
                problems.append(f"{host}: {str(error).strip().splitlines()[-1]}")
        if not found:
            self.close()
            raise DeviceError(f"No host of the cluster can run {device}. Each needs shark. {' '.join(problems)}")
        kinds = [kind for kind, _ in found]
        self.device, self.target, self.hardware = chosen = max(kinds, key=kinds.count)
        self._actors = [actor for kind, actor in found if kind == chosen]
        if len(self._actors) < len(found):
            warnings.warn(f"The cluster has several kinds of hardware. Only {self.hardware} is used.", stacklevel=3)

    @property
    def lanes(self) -> int:
        return len(self._actors)

    def measure(self, contests: Sequence[Contest]) -> list[list[Outcome]]:
        ray, done = self._ray, {}
        for attempt in range(_ATTEMPTS):
            # With no other host to turn to, a worker that is restarting is waited for, however slowly it starts.
            retries = 2 if self.lanes > 1 else -1
            calls = {
                number: self._actors[(number + attempt) % self.lanes]
                .measure.options(max_task_retries=retries)
                .remote(self._arguments, contest)
                for number, contest in enumerate(contests)
                if number not in done
            }
            for number, call in calls.items():
                contest = contests[number]
                try:
                    done[number] = ray.get(call, timeout=contest.limit_s + 2 * contest.timeout_s + 60)
                except ray.exceptions.RayError as error:  # The host's fault, not a candidate's: nothing is recorded.
                    lost, failure = self._actors[(number + attempt) % self.lanes], error
                    self._actors = [actor for actor in self._actors if actor is not lost] or [lost]
            if len(done) == len(contests):
                return [done[number] for number in range(len(contests))]
        raise DeviceError(f"The cluster's workers keep failing: {failure}\nRun again: the trials so far are kept.")

    def close(self) -> None:
        if self._connected:
            self._ray.shutdown()
