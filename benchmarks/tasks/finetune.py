"""Two peers fine-tune a Hugging Face model with the default optimizer, at 10,000x.

python -m benchmarks.tasks.finetune text [--data PATH]    distilgpt2, by default on Python's manual
python -m benchmarks.tasks.finetune chat [--data PATH]    SmolLM2-135M-Instruct, by default on docstrings
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.tasks.corpora import prose, write_conversations
from benchmarks.tasks.swarms import toml, train
from tests.harness import Swarm

MODELS = {"text": "distilbert/distilgpt2", "chat": "HuggingFaceTB/SmolLM2-135M-Instruct"}
TOKEN_CAPS = {"text": 256, "chat": 32}  # in a conversation only the reply's tokens count


def written_by(folder: Path, prompt: str, chat: bool) -> str:
    """Through transformers alone. Plain text is sampled, because greedy distilgpt2 repeats itself."""
    import transformers

    transformers.set_seed(0)
    writer = transformers.pipeline("text-generation", str(folder), device="cpu")
    given: Any = [{"role": "user", "content": prompt}] if chat else prompt
    written = writer(given, max_new_tokens=30, do_sample=not chat, return_full_text=False)
    return str(written[0]["generated_text"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=MODELS)
    parser.add_argument("--model", help="a name or a folder, in place of the usual one")
    parser.add_argument("--round-seconds", type=int, default=60)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--prompt")
    args = parser.parse_args()
    chat, grace = args.kind == "chat", args.round_seconds / 6
    with tempfile.TemporaryDirectory() as scratch, Swarm(scratch) as swarm:
        data = args.data or Path(scratch, "data.jsonl" if chat else "data.txt")
        if args.data is None and chat:
            write_conversations(data)
        elif args.data is None:
            data.write_text(prose(), encoding="utf-8")
        run_file = toml(
            run={"rounds": args.rounds},
            model={"name": args.model or MODELS[args.kind], "context": 128},
            data={"path": str(data.resolve())},
            swarm={
                "min_peers": 2,
                "token_cap": TOKEN_CAPS[args.kind],
                "round_seconds": args.round_seconds,
                "grace_seconds": grace,
                "patience_seconds": args.round_seconds + 2 * grace,
            },
        )
        outcome = train(swarm, args.kind, run_file, [[], []])
        print(json.dumps(outcome.summary), flush=True)
        swarm.command("export", Path(scratch, "export"), "--home", outcome.home)
        prompt = args.prompt or ("What does shutil.copytree do?" if chat else "A function")
        print(json.dumps({"prompt": prompt, "text": written_by(Path(scratch, "export"), prompt, chat)}))


if __name__ == "__main__":
    main()
