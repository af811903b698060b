"""Runs the run's benchmarks and prompts at each checkpoint that an evaluator has time for."""

import asyncio
from pathlib import Path
from typing import Any

from ..protocol.errors import UserError
from ..protocol.reports import Notice, Scored
from ..train.requirements import require
from ..train.spec import EvaluationSpec, TaskSpec
from .helpers import in_a_process
from .node import Node

POLL_SECONDS = 0.5
HEADLINE_METRICS = ("acc_norm", "acc")


def evaluate(folder: str, round_: int, device: str, tasks_from: str | None) -> dict[str, Any]:
    from ..train.export.zero_shot import run_benchmarks
    from .replay import open_newest

    learner, _ = open_newest(Path(folder), device, round_=round_)
    spec = TaskSpec.of(learner.manifest).evaluation or EvaluationSpec()
    samples = [learner.generate(prompt, spec.max_tokens, chat=spec.chat) for prompt in spec.prompts]
    names = spec.task_names
    found = run_benchmarks(learner, names, spec.limit, only_names=True, folder=tasks_from) if names else {}
    scores = {
        task: found[task][next(name for name in (*HEADLINE_METRICS, *found[task]) if name in found[task])]
        for task in names
        if found.get(task)
    }
    return {"scores": {task: score for task, score in scores.items() if abs(score) < 1e9}, "samples": samples}


async def keep_evaluating(device: str, tasks_from: Path | None, node: Node) -> None:
    if not (spec := TaskSpec.of(node.view().manifest).evaluation):
        raise UserError(
            "This run names nothing to evaluate.", "Leave out --evaluate, and use `distro-peer eval`."
        )
    for module in ("lm_eval", "accelerate") if spec.tasks else ():
        require(module, "Running benchmarks")
    done, problem = b"", ""
    while True:
        await asyncio.sleep(POLL_SECONDS)
        newest = node.view().newest_checkpoint
        if newest is None or newest.id == done:
            continue
        done = newest.id
        try:
            found = await in_a_process(
                evaluate, str(node.home.folder), newest.round, device, tasks_from and str(tasks_from)
            )
        except UserError as error:
            if problem != (problem := str(error)):
                node.tell(Notice("evaluation_failed", f"Could not evaluate round {newest.round:,}. {error}"))
        else:
            node.tell(Scored(newest.round, **found))
