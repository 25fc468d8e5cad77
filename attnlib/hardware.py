"""What a backend would run on: this machine's devices, or a named card."""

import re
from dataclasses import dataclass
from functools import cache

import torch

from attnlib.errors import InvalidInputError

NVIDIA = tuple(f"sm{n}" for n in range(10, 1000))
"""Every number that an architecture may have, so that one which is not out yet counts as a later one."""
_CARDS = {
    "V100": "sm70",
    "T4": "sm75",
    "A100": "sm80",
    "A10": "sm86",
    "L4": "sm89",
    "L40S": "sm89",
    "H100": "sm90",
    "H200": "sm90",
    "B200": "sm100",
    "RTX 3090": "sm86",
    "RTX 4090": "sm89",
    "RTX 5090": "sm120",
    "MI300X": "gfx942",
}


@cache
def sm(first: int, last: int = 999) -> tuple[str, ...]:
    """The NVIDIA architectures from `first` to `last`, both included."""
    return tuple(arch for arch in NVIDIA if first <= int(arch[2:]) <= last)


@dataclass(frozen=True)
class Hardware:
    name: str
    device: str  # torch's device type, which is "cuda" for AMD too
    arch: str  # "sm90", "gfx942", or the device type where that says it all
    present: bool = True

    @property
    def usual_dtype(self) -> torch.dtype:
        if self.device == "cpu":
            return torch.float32
        return torch.float16 if self.arch in sm(0, 75) or self.device == "mps" else torch.bfloat16

    def __str__(self) -> str:
        return self.name if self.arch == self.device else f"{self.name} ({self.arch})"


def named_gpu(name: str) -> Hardware:
    """A card that need not be in this machine. `4090`, `rtx-4090` and `NVIDIA GeForce RTX 4090` are the same."""
    card = {_model(each): each for each in _CARDS}.get(_model(str(name)))
    if card is None:
        raise InvalidInputError(f"unknown gpu {name!r}; the known ones are {', '.join(_CARDS)}")
    return Hardware(card, "cuda", _CARDS[card], present=False)


def _model(name: str) -> str:
    return re.sub(r"NVIDIA|GEFORCE|TESLA|RTX|[\s_-]", "", name.upper())


def resolve_device(device: torch.device | str | None) -> torch.device:
    """The device in the form that its tensors report. `None` is the GPU if there is one."""
    try:
        found = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise InvalidInputError(f"device {device!r} is not a torch device: {error}") from None
    if found.type in ("cpu", "meta"):
        return torch.device(found.type)
    if found.index is not None:
        return found
    return torch.device(found.type, torch.accelerator.current_device_index() if _count(found.type) else 0)


@cache
def hardware_of(device: torch.device) -> Hardware:
    if device.type != "cpu" and (device.index or 0) >= _count(device.type):
        return Hardware(str(device), device.type, device.type, present=False)
    if device.type != "cuda":
        return Hardware(device.type.upper(), device.type, device.type)
    card = torch.cuda.get_device_properties(device)
    arch = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm{card.major}{card.minor}"
    return Hardware(card.name, "cuda", arch)


def _count(device_type: str) -> int:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return torch.accelerator.device_count() if accelerator and accelerator.type == device_type else 0


def require_present(device: torch.device | str) -> None:
    if not hardware_of(resolve_device(device)).present:
        raise InvalidInputError(f"device {device} is not in this machine, or this torch cannot use it")
