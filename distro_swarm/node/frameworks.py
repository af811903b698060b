"""`join_swarm`: one line that makes a transformers or Lightning trainer a peer of a swarm."""

import math
import secrets
from typing import Any

import torch

from ..protocol.errors import UserError
from ..train.loops.models import rate_of
from .swarm_optimizer import SwarmOptimizer


def join_swarm(trainer: Any, **settings: Any) -> None:
    """Call it before training. The trainer's parameter groups, rates, schedule and length become the run's.

    `settings` are `SwarmOptimizer`'s. Each peer shuffles its data differently.
    """
    libraries = {kind.__module__.partition(".")[0] for kind in type(trainer).__mro__}
    if "transformers" in libraries:
        _join_with_transformers(trainer, settings)
    elif found := libraries & {"lightning", "pytorch_lightning"}:
        _join_with_lightning(trainer, found.pop(), settings)
    else:
        raise UserError(
            f"join_swarm takes a Trainer of transformers or Lightning, not {type(trainer).__name__}.",
            "In a loop of your own, or with Accelerate, use SwarmOptimizer as the optimizer.",
        )


def _in_place_of(
    own: torch.optim.Optimizer, model: torch.nn.Module, steps: float, settings: dict[str, Any]
) -> SwarmOptimizer:
    if "rounds" not in settings and not 0 < steps < math.inf:
        raise UserError("The trainer does not know how long it will train.", "Set its max_steps.")
    groups = [group | {"weight_decay": group.get("weight_decay", 0.0)} for group in own.param_groups]
    chosen: dict[str, Any] = (
        {"rounds": math.ceil(steps / settings.get("token_cap", 1))} if "rounds" not in settings else {}
    )
    optimizer = SwarmOptimizer(groups, model=model, lr=max(map(rate_of, groups)), **chosen, **settings)
    torch.manual_seed(secrets.randbits(32))
    return optimizer


def _check_alone(processes: int) -> None:
    if processes > 1:
        raise UserError(
            "A peer's trainer must use one device.", "Start a peer for each, with a home of its own."
        )


def _join_with_transformers(trainer: Any, settings: dict[str, Any]) -> None:
    from transformers import TrainerCallback

    args, training_step = trainer.args, trainer.training_step
    _check_alone(args.world_size)
    steps = args.max_steps
    if steps <= 0 and hasattr(trainer.train_dataset, "__len__"):
        batches = math.ceil(len(trainer.get_train_dataloader()) / args.gradient_accumulation_steps)
        steps = math.ceil(args.num_train_epochs * batches)
    optimizer = trainer.optimizer = _in_place_of(trainer.create_optimizer(), trainer.model, steps, settings)
    if trainer.lr_scheduler:
        trainer.lr_scheduler.optimizer = optimizer
    args.data_seed = trainer.accelerator.dataloader_config.data_seed = secrets.randbits(31)

    def noting_the_loss(*arguments: Any, **options: Any) -> Any:
        optimizer.note_loss(loss := training_step(*arguments, **options))
        return loss

    class Following(TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_training_stop |= optimizer.finished

        def on_train_end(self, *_: Any, **__: Any) -> None:
            optimizer.close()

    trainer.training_step = noting_the_loss
    trainer.add_callback(Following())


def _join_with_lightning(trainer: Any, library: str, settings: dict[str, Any]) -> None:
    from importlib import import_module

    base: Any = import_module(library).Callback
    _check_alone(trainer.world_size)

    class Following(base):  # type: ignore[misc]
        def on_fit_start(self, trainer: Any, module: Any) -> None:
            if len(trainer.optimizers) != 1:
                raise UserError("A swarm stands in for one optimizer.", "Make one, with several groups.")
            self.optimizer = _in_place_of(
                trainer.optimizers[0], module, trainer.estimated_stepping_batches, settings
            )
            trainer.optimizers = [self.optimizer]
            for config in trainer.lr_scheduler_configs:
                for scheduler in (config.scheduler, *getattr(config.scheduler, "_schedulers", ())):
                    scheduler.optimizer = self.optimizer

        def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
            trainer.should_stop |= self.optimizer.finished

        def on_train_end(self, *_: Any) -> None:
            self.optimizer.close()

    trainer.callbacks.append(Following())
