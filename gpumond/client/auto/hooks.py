"""Hooks on torch's classes and functions. None is on an instance, so all stay what they were."""

import sys
from threading import get_ident
from typing import Any

from gpumond.client.auto.models import Models, has_loss
from gpumond.client.auto.relay import Relay
from gpumond.client.cuda.torch_calls import batches_left, run_while_compiling, tracing_check
from gpumond.client.integrations.batches import batch_size_of, samples_in


def hook_modules(relay: Relay) -> None:
    """It takes the place of torch's own two lines, so a call gains no frame, and little time."""
    torch, is_tracing, models = sys.modules["torch"], tracing_check(), Models()
    has_gradients = torch.is_grad_enabled
    if torch.nn.Module.__call__.__code__.co_names != ("_compiled_call_impl", "_call_impl"):
        raise NotImplementedError("torch.nn.Module.__call__ is not as we know it")

    def calling(module: Any, args: Any) -> bool:
        model = models.of(module)
        if not model.has_weights:
            return relay.finder.calling_loss()
        return relay.finder.calling(model, module, args, has_gradients())

    def called(ends_forward: bool, output: Any) -> None:
        if relay.marker.section == "forward" and (ends_forward or has_loss(output)):
            relay.marker.end_section()

    def skipped(module: Any, args: Any) -> None:
        relay.skipper.called_with = models.of(module).samples_in(args)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        run = self._call_impl if self._compiled_call_impl is None else self._compiled_call_impl
        if is_tracing() or relay.is_inside:
            return run(*args, **kwargs)
        if relay.skipper.left:
            if id(self) not in relay.finder.trained.modules:
                return run(*args, **kwargs)
            if self.training:
                if relay.skipper.counts_calls:
                    relay.tell(skipped, self, args)
                return run(*args, **kwargs)
        if not relay.hears("forward"):
            return run(*args, **kwargs)
        ends_forward = relay.tell(calling, self, args)
        with relay:
            output = run(*args, **kwargs)
        relay.tell(called, ends_forward, output)
        return output

    relay.replace(torch.nn.Module, "__call__", call)


def hook_loaders(relay: Relay) -> None:
    torch, is_tracing = sys.modules["torch"], tracing_check()
    data, has_gradients = torch.utils.data, torch.is_grad_enabled
    iterator_class = data.dataloader._BaseDataLoaderIter
    begin, take = data.DataLoader.__iter__, iterator_class.__next__
    full_sizes: dict[int, int | None] = {}  # by data set

    def beginning(loader: Any) -> None:
        """Starting the workers is part of the first wait, which goes on in `__next__`."""
        full_sizes[id(loader.dataset)] = batch_size_of(loader)
        relay.finder.fetching(id(loader.dataset), has_gradients(), True)

    def fetched(dataset: int, batch: Any, iterator: Any) -> None:
        relay.skipper.full_batches = batches_left(iterator) - 1 if full_sizes.get(dataset) else 0
        relay.finder.fetched(dataset, samples_in(batch, full_sizes.get(dataset)) or 0)

    def skipped(dataset: int, batch: Any) -> None:
        relay.skipper.samples += samples_in(batch, full_sizes.get(dataset)) or 0

    def iterate(self: Any) -> Any:
        if is_tracing() or relay.is_inside or not relay.hears("data"):
            return begin(self)
        relay.tell(beginning, self)
        with relay:
            return begin(self)

    def take_next(self: Any) -> Any:
        if is_tracing():
            return take(self)
        dataset, skipper = id(getattr(self, "_dataset", None)), relay.skipper
        if skipper.left and dataset == skipper.dataset and relay.thread == get_ident():
            try:
                batch = take(self)
            except StopIteration:
                relay.catch_up()
                relay.tell(relay.finder.exhausted)
                raise
            relay.tell(skipped, dataset, batch)
            return batch
        if relay.is_inside or not relay.hears("data"):
            return take(self)
        relay.tell(relay.finder.fetching, dataset, has_gradients(), False)
        with relay:
            batch = take(self)
        relay.tell(fetched, dataset, batch, self)
        return batch

    relay.replace(data.DataLoader, "__iter__", iterate)
    relay.replace(iterator_class, "__next__", take_next)
    relay.lifted.add("data", iterator_class, "__next__")


def hook_backward(relay: Relay) -> None:
    autograd, is_tracing = sys.modules["torch"].autograd, tracing_check()
    original = autograd.backward

    def backward(*args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return original(*args, **kwargs)
        relay.skipper.depth = 0  # after an error in an update, it would stay above
        if relay.skipper.left or not relay.hears_backward():
            return original(*args, **kwargs)
        relay.tell(relay.finder.backward_begins)
        with relay:
            result = original(*args, **kwargs)
        relay.tell(relay.updates.backward_ends)
        return result

    relay.replace(autograd, "backward", backward)
    relay.lifted.add("backward", autograd, "backward")


def hook_optimizers(relay: Relay) -> None:
    module, is_tracing = sys.modules["torch.optim.optimizer"], tracing_check()
    original = module.Optimizer.__init__

    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if not is_tracing():
            relay.tell(relay.finder.optimizer_made, self)

    @run_while_compiling
    def note_compiled_update() -> bool:
        relay.updates.was_compiled = True
        return True

    def before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        if is_tracing():
            note_compiled_update()
        else:
            relay.update_begins(id(optimizer))

    def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not is_tracing():
            relay.update_ends(id(optimizer))

    relay.add_hooks(before_step, after_step)
    # Registering them would use up two of the numbers that a model's own hooks are pickled under.
    module._global_optimizer_pre_hooks[-1] = before_step
    module._global_optimizer_post_hooks[-1] = after_step
    relay.replace(module.Optimizer, "__init__", initialise)


def hook_scalers(relay: Relay) -> None:
    """A step that it skips is a step all the same."""
    torch, is_tracing = sys.modules["torch"], tracing_check()
    scaler_class = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    original = scaler_class.step

    def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return original(self, optimizer, *args, **kwargs)
        relay.update_begins(id(optimizer))
        try:
            return original(self, optimizer, *args, **kwargs)
        finally:
            relay.update_ends(id(optimizer))

    relay.replace(scaler_class, "step", step)


def hook_torch_save(relay: Relay) -> None:
    _hook_save(relay, sys.modules["torch"], "save")


def hook_distributed_save(relay: Relay) -> None:
    package = sys.modules["torch.distributed.checkpoint"]
    for name in {"save", "async_save"} & vars(package).keys():
        _hook_save(relay, package, name)


def hook_safetensors(relay: Relay) -> None:
    _hook_save(relay, sys.modules["safetensors.torch"], "save_file")


def _hook_save(relay: Relay, owner: Any, name: str) -> None:
    original, is_tracing = getattr(owner, name), tracing_check()

    def save(*args: Any, **kwargs: Any) -> Any:
        if is_tracing() or relay.is_inside:
            return original(*args, **kwargs)
        is_pickling = sys._getframe(1).f_globals.get("__name__") == "torch.storage"  # any tensor
        if is_pickling or not relay.hears("save"):
            return original(*args, **kwargs)
        phase = relay.tell(relay.finder.saving)
        try:
            with relay:
                return original(*args, **kwargs)
        finally:
            if phase is not None:
                relay.tell(relay.marker.session.leave, phase, None)

    relay.replace(owner, name, save)
    if getattr(home := sys.modules[original.__module__], name, None) is original:
        setattr(home, name, save)  # where a pickle looks for it
