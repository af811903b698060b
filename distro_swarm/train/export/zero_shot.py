"""Benchmarks through lm-eval, run on the exported model, so the scores are those that others will get."""

import difflib
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from ...protocol.errors import UserError
from ..learner import Learner
from ..requirements import require
from ..tasks.hub import first_line, import_transformers
from ..tasks.language import LanguageObjective

BATCH_TOKENS = 4_096


def check_installed() -> None:
    for module in ("lm_eval", "accelerate"):
        require(module, "Running benchmarks")


def run_benchmarks(
    learner: Learner,
    tasks: Sequence[str],
    limit: int | None,
    *,
    only_names: bool = False,
    folder: str | None = None,
) -> dict[str, dict[str, float]]:
    """Each task's metrics with no examples in the prompt. A task is an lm-eval name or YAML file.

    Tasks from the network are `only_names`: lm-eval's own, or those of the YAML files in `folder`.
    """
    if not isinstance(learner.objective, LanguageObjective):
        raise UserError("The benchmarks are for language models.", "Leave out --zero-shot and --tasks.")
    check_installed()
    import_transformers("Running benchmarks")
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    for task in filter(lambda task: only_names and Path(task).exists(), tasks):
        raise UserError(f"The task {task} is also a file here.", "Start this node in another folder.")
    manager = _task_manager(tasks, folder)
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        learner.export(Path(scratch))
        batch = max(1, BATCH_TOKENS // learner.objective.sample_tokens)
        model = HFLM(scratch, device=str(learner.device), batch_size=batch, trust_remote_code=False)
        try:
            report = lm_eval.simple_evaluate(
                model, tasks=list(tasks), task_manager=manager, num_fewshot=0, limit=limit, log_samples=False
            )
        except Exception as error:  # it passes on the errors of the hub client, datasets, YAML and Jinja
            raise UserError(
                f"lm-eval could not run {', '.join(tasks)}: {type(error).__name__}: {first_line(error)}",
                "Check the task and the connection to the Hugging Face Hub; "
                f"no answer may be longer than the model's context of {model.max_length} tokens.",
            ) from None
    return {task: _metrics(found) for task, found in report["results"].items()}


def _task_manager(tasks: Sequence[str], folder: str | None) -> Any:
    from lm_eval.tasks import TaskManager

    named = [task for task in tasks if not Path(task).is_file()]
    manager = TaskManager(include_defaults=False, include_path=folder)
    if not set(named) <= set(manager.all_tasks):  # indexing its own thousands takes seconds
        manager = TaskManager(include_path=folder)
    for task in named:
        if task not in manager.all_tasks:
            close = difflib.get_close_matches(task, manager.all_tasks, n=1)
            raise UserError(
                f"{task!r} is neither an lm-eval task nor a file.",
                f"Did you mean {close[0]}?" if close else "List the tasks with: lm-eval ls tasks",
            )
    return manager


def _metrics(found: dict[str, Any]) -> dict[str, float]:
    return {
        key.removesuffix(",none"): float(value)
        for key, value in found.items()
        if "," in key and not isinstance(value, str)  # "metric,filter"; an unknown error bar is "N/A"
    }
