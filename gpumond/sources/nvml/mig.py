"""Finding a card's MIG instances."""

from collections.abc import Iterator

import pynvml

from gpumond.model.samples import Gpu, MigInstance
from gpumond.sources.nvml.calls import (
    NO_PERMISSION,
    NOT_FOUND,
    NOT_SUPPORTED,
    Handle,
    code_of,
    is_too_new,
    text,
)

_INVALID_ARGUMENT = 2  # the handle of an instance that has been destroyed


def is_in_mig_mode(handle: Handle) -> bool:
    try:
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0])
    except pynvml.NVMLError as error:
        if code_of(error) != NOT_SUPPORTED and not is_too_new(error):
            raise
        return False


def instances_on(card: Gpu, handle: Handle) -> Iterator[Gpu]:
    """Those that this process may see."""
    assert card.uuid
    for own in _handles_on(handle):
        gpu_instance = pynvml.nvmlDeviceGetGpuInstanceId(own)
        compute_instance = pynvml.nvmlDeviceGetComputeInstanceId(own)
        instance = MigInstance(card.uuid, gpu_instance, compute_instance, _profile(own))
        yield card.with_instance(text(pynvml.nvmlDeviceGetUUID(own)), instance)


def find_instance(gpu: Gpu, card: Handle) -> Handle | None:
    return next((own for own in _handles_on(card) if is_handle_of(gpu, own)), None)


def is_handle_of(gpu: Gpu, handle: Handle) -> bool:
    """The driver gives the handles of destroyed instances to new ones."""
    assert gpu.instance
    try:
        uuid = text(pynvml.nvmlDeviceGetUUID(handle))
        return (uuid, _profile(handle)) == (gpu.uuid, gpu.instance.profile)
    except pynvml.NVMLError as error:
        if code_of(error) not in (NOT_FOUND, _INVALID_ARGUMENT):
            raise
        return False


def _handles_on(card: Handle) -> Iterator[Handle]:
    if not is_in_mig_mode(card):
        return
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        try:
            yield pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)
        except pynvml.NVMLError as error:
            if code_of(error) not in (NOT_FOUND, NO_PERMISSION):
                raise


def _profile(handle: Handle) -> str:
    """An instance's name is its card's, then "MIG", then its profile."""
    return text(pynvml.nvmlDeviceGetName(handle)).rpartition("MIG ")[2]
