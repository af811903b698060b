"""`distro-peer export`: the weights in a home, as a model folder."""

import argparse
from pathlib import Path

from distro_swarm.console.flags import add_home, add_json, add_number, one_of, print_result
from distro_swarm.protocol.errors import UserError
from distro_swarm.protocol.limits import MAX_ROUNDS
from distro_swarm.protocol.text import printable


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "export",
        help="write the newest weights as a Hugging Face model folder",
        description="Writes this home's weights as a transformers or diffusers folder, with a model card.",
    )
    parser.add_argument("folder", type=Path, metavar="OUT_DIR", help="a new or empty folder")
    add_number(parser, "--round", 0, MAX_ROUNDS, help="an earlier round (default: the newest)")
    parser.add_argument(
        "--dtype",
        type=one_of("fp32", "bf16", "fp16"),
        default="fp32",
        metavar="TYPE",
        help="fp32, bf16 or fp16 (default: %(default)s)",
    )
    parser.add_argument(
        "--lora",
        type=one_of("adapter", "merged", "both"),
        metavar="FORM",
        help="for a LoRA run: adapter, merged, or both (the default), with the adapter in adapter/",
    )
    parser.add_argument(
        "--base-model", metavar="NAME", help="what an adapter names as its base (default: the run's)"
    )
    parser.add_argument("--push", metavar="REPO", help="also upload it to this Hugging Face repository")
    parser.add_argument(
        "--public", action="store_true", help="if --push creates the repository, make it public"
    )
    parser.add_argument(
        "--data", type=Path, metavar="PATH", help="your private data, if the model has batch norms to measure"
    )
    add_home(parser)
    add_json(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from distro_swarm.console.bars import showing_progress
    from distro_swarm.train.export.folders import check_unused
    from distro_swarm.train.export.hub_upload import check_can_push, push

    check_unused(args.folder)
    if args.public and not args.push:
        raise UserError("--public is for a repository, and none was named.", "Add --push REPO.")
    if args.push:
        check_can_push(args.push)
    from distro_swarm.node.publishing import export
    from distro_swarm.train.tasks.objective import ExportOptions

    options = ExportOptions(args.dtype, args.lora, args.base_model)
    with showing_progress() as progress:
        round_, state = export(args.home, args.folder, args.round, options, args.data, progress)
    lines = [f"Wrote the weights of round {round_} to {printable(str(args.folder))}."]
    if url := args.push and push(args.folder, args.push, round_, is_public=args.public):
        lines.append(f"Uploaded them to {printable(url)}")
    fields = {"round": round_, "state": state.hex(), "folder": str(args.folder), "url": url}
    print_result(args, "\n".join(lines), "exported", **fields)
