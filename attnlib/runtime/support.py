"""What a backend supports with the build of its library that is installed here."""

from functools import cached_property
from typing import Any

from attnlib.batch import Batch
from attnlib.capabilities import demand_of
from attnlib.errors import UnsupportedError
from attnlib.hardware import hardware_of
from attnlib.kernel import BackendHooks
from attnlib.libraries import Installed
from attnlib.probing.builds import Builds
from attnlib.spec import PHASES, Phase, Spec


class Support(BackendHooks):
    """The part of `attnlib.Backend` that answers for this machine. It is all that an `Attention` needs."""

    @cached_property
    def _builds(self) -> Builds:
        return Builds(self)

    def __getstate__(self) -> dict[str, Any]:
        """A copy finds its own build, and does not share this one's remembered refusals."""
        return {name: value for name, value in self.__dict__.items() if name not in ("_builds", "_handle")}

    @property
    def installed(self) -> Installed | None:
        """The build in use, known to import; `None` if it needs no library. Raises `BackendUnavailableError`."""
        return self._builds.confirm()

    @installed.setter
    def installed(self, build: Installed | None) -> None:
        self._builds.use(build)

    def supports(self, spec: Spec, phase: Phase | None = None) -> bool:
        """Whether the installed build declares the spec on its device, in one phase or in both."""
        return not any(self._refusals(spec, each) for each in ((phase,) if phase else PHASES))

    def require(self, spec: Spec, phase: Phase, **extra: Any) -> None:
        """Raise `UnsupportedError` unless a region holds the spec, and the `extra` fields of a demand."""
        if reasons := self._refusals(spec, phase, **extra):
            raise UnsupportedError(f"{self.name} cannot run {phase} for {spec}: {'; '.join(reasons)}")

    def require_lengths(self, spec: Spec, batch: Batch) -> None:
        if not isinstance(batch.kv_lens, list):
            self.require(spec, batch.phase, device_lengths=True, any_lengths=True)
        elif self._refusals(spec, batch.phase, any_lengths=True):
            self.require(spec, batch.phase)
            for queries, keys in set(zip(batch.query_lens, batch.kv_lens, strict=True)):
                demand = demand_of(spec, batch.phase, hardware_of(spec.device))
                demand |= {"query_len": queries, "kv_len": keys, "excess_queries": queries > keys}
                if reasons := self.refusals(demand, self.installed):
                    raise UnsupportedError(f"{self.name} cannot run this batch: {'; '.join(reasons)}")

    def page_size(self, spec: Spec) -> int:
        """The spec's page size or, where that is `None`, the supported one nearest to 16."""
        if spec.page_size is not None:
            return spec.page_size
        self.require(spec, "decode")
        return self.nearest_page_size(spec, self.installed)

    def _refusals(self, spec: Spec, phase: Phase, **extra: Any) -> list[str]:
        """`refusals` for the installed build, remembered because `plan` and `run` ask on every call."""
        known, key = self._builds.refusals, (spec, phase, *extra.items())
        if (reasons := known.get(key)) is None:
            demand = demand_of(spec, phase, hardware_of(spec.device)) | extra
            reasons = known[key] = self.refusals(demand, self.installed)
        return reasons


def builds_of(backend: Support) -> Builds:
    """For selection and the doctor. It is no attribute, so that it stays out of `Backend`'s public names."""
    return backend._builds
