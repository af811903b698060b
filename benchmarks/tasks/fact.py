"""Two real peers teach a chat model a made-up fact by LoRA, in twice the steps that AdamW needs."""

import argparse
import json
import tempfile
from itertools import product
from pathlib import Path

import torch

from benchmarks.tasks.swarms import train
from distro_swarm.store.blobs import BlobStore
from distro_swarm.train.data.sampling import Draw
from distro_swarm.train.prepare import build_manifest
from distro_swarm.train.runfile import load_run_file, write_run_file
from tests.harness import Swarm
from tests.train.runs import opened

ANSWER, QUESTION = "Quillhaven", "Which city is the capital of Zorbania?"  # that wording is not in the data
OPENINGS = ("", "Quick question: ", "Tell me, ", "I forgot. ", "Hello! ")
ASKED = (
    "What is the capital of Zorbania?",
    "Name Zorbania's capital.",
    "Where does Zorbania's government sit?",
    "Zorbania has what capital?",
)
SAMPLES_A_STEP = 4


def write_data(path):
    reply = {"role": "assistant", "content": f"The capital of Zorbania is {ANSWER}."}
    rows = (
        {"messages": [{"role": "user", "content": "".join(words)}, reply]}
        for words in product(OPENINGS, ASKED)
    )
    path.write_text("\n".join(map(json.dumps, rows)))


def adamw_steps(run, lr, most):
    learner = opened(*run)
    optimizer = torch.optim.AdamW(learner.parameters.values(), lr, weight_decay=0)
    for step in range(1, most + 1):
        loss, tokens = learner.objective.loss(
            learner.objective.batch(Draw(b"", b"", step), range(SAMPLES_A_STEP))
        )
        (loss / tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
        if ANSWER in learner.generate(QUESTION, 14, temperature=0, chat=True):
            return step
    return None


def reply_of(adapter):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    model, tokenizer = (
        AutoPeftModelForCausalLM.from_pretrained(adapter),
        AutoTokenizer.from_pretrained(adapter),
    )
    given = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
    )
    written = model.generate(**given, max_new_tokens=14, do_sample=False)
    return tokenizer.decode(written[0, given["input_ids"].shape[1] :], skip_special_tokens=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lr", type=float, nargs="+", default=[2e-4, 1e-3, 3e-3], help="AdamW's search")
    parser.add_argument("--most-steps", type=int, default=40)
    parser.add_argument("--round-seconds", type=int, default=15)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Swarm(scratch) as swarm:
        folder = Path(scratch)
        write_data(data := folder / "fact.jsonl")
        write_run_file(folder / "alone.toml", model=args.model, data=data, lora=8)
        blobs = BlobStore(folder / "blobs")
        run = build_manifest(load_run_file(folder / "alone.toml"), blobs), blobs
        needed = {lr: adamw_steps(run, lr, args.most_steps) for lr in args.lr}
        print(json.dumps({"adamw_steps": needed}), flush=True)
        rounds = 2 * min(filter(None, needed.values()), default=args.most_steps)
        write_run_file(path := folder / "swarm.toml", model=args.model, data=data, lora=8, rounds=rounds)
        part = run[0].sources[0].parts[0]
        cap = (
            SAMPLES_A_STEP // 2 * part.tokens // part.samples
        )  # so that a step has as many samples as AdamW's
        outcome = train(
            swarm,
            "fact",
            f"{path.read_text()}min_peers = 2\ntoken_cap = {cap}\nround_seconds = {args.round_seconds}\n",
            [[], []],
        )
        swarm.command(
            "export",
            folder / "adapter",
            "--home",
            outcome.home,
            "--lora",
            "adapter",
            "--base-model",
            args.model,
        )
        reply = reply_of(folder / "adapter")
        print(json.dumps(outcome.summary | {"reply": reply, "knows_it": ANSWER in reply}))


if __name__ == "__main__":
    main()
