"""The README of an export: what was trained, on what, by whom, and how to check it."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import asdict

from ...ledger.chain import Block
from ...ledger.changes import in_force, sources_in
from ...ledger.credit import Credits
from ...ledger.deal import source_uses
from ...ledger.standing import last_round
from ...optim.recipe import Recipe
from ...protocol.data import Deal
from ...protocol.identity import peer_id
from ...protocol.manifest import Manifest
from ...protocol.text import printable
from ..spec import TaskSpec

MOST_CONTRIBUTORS = 200
_RULES = ("batch_tokens", "token_cap", "round_seconds", "staleness", "faults", "invite_only", "audits")
_WIDTH, _HEIGHT, _MARGIN = 640, 300, 50

Curve = Sequence[tuple[int, float]]


@dataclass(frozen=True)
class Story:
    manifest: Manifest
    block: Block
    state: bytes
    credits: Credits
    deal: Deal
    names: Mapping[bytes, str]  # by the peers' own word
    losses: Mapping[str, Curve]
    scores: Mapping[str, Curve]


def _text(text: str) -> str:
    """As character references, so that nobody's text becomes Markdown, HTML or a link."""
    return re.sub(r"[^\w ,-]|_", lambda found: f"&#{ord(found[0])};", printable(text))


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    return ["", *(f"| {' | '.join(map(str, row))} |" for row in (head, ["---"] * len(head), *rows)), ""]


def _settings(story: Story) -> list[str]:
    manifest, standing = story.manifest, story.block.standing
    recipe, rules = Recipe.from_wire(manifest.optimizer), asdict(in_force(standing, manifest.rules))
    recipe = recipe.changed(standing.settings)
    compression = 2 * manifest.parameters / (standing.settings.payload_bytes or manifest.payload_bytes)
    rows = [
        ("Trained parameters", f"{manifest.parameters:,}"),
        ("Model", _text(json.dumps(manifest.task["model"], default=str))),
        ("Compression", f"{compression:,.0f}×"),
        ("`lr`", f"{recipe.lr:g}, with the {standing.schedule.shape} schedule"),
        ("`weight_decay`", f"{recipe.weight_decay:g}"),
        *((f"`{name}`", json.dumps(rules[name])) for name in _RULES),
    ]
    lines = ["## Settings", *_table(("Setting", "Value"), rows)]
    if back := standing.rollback:
        lines.append(f"Round {standing.rolled_back_at:,} went back to the weights of round {back.round:,}.")
    if standing.orders:
        lines.append(
            f"These are the settings after the host's {standing.orders:,} orders, which the log holds.\n"
        )
    return lines


def _data(story: Story) -> list[str]:
    uses = source_uses(story.deal, sources_in(story.block.standing, story.manifest))
    if not uses:
        is_shared = story.manifest.shards and not TaskSpec.of(story.manifest).private
        return [
            "## Data",
            "",
            "The host supplied the data." if is_shared else "Each peer had its own data.",
            "",
        ]
    rows = (
        (
            _text(use.name),
            f"{use.weight:.1%}",
            f"{use.share:.1%}",
            f"{use.tokens:,}",
            "" if use.epochs is None else f"{use.epochs:.2f}",
        )
        for use in uses
    )
    return [
        "## Data",
        *_table(("Source", "Weight", "Share of the samples", "Tokens prepared", "Epochs"), rows),
    ]


def _results(story: Story) -> list[str]:
    curves = {f"{name} loss": curve for name, curve in story.losses.items()} | dict(story.scores)
    rows = [
        (_text(name), f"{curve[-1][1]:.4f}", f"{curve[-1][0]:,}") for name, curve in curves.items() if curve
    ]
    if not rows:
        return []
    table = _table(("As peers reported it", "Latest", "Round"), rows)
    return ["## Results", "", *["![Loss by round](loss.svg)"] * any(story.losses.values()), *table]


def _contributors(story: Story) -> list[str]:
    ranked = sorted(story.credits.values(), key=lambda one: (-one.tokens, one.author))
    rows = (
        (
            _text(story.names.get(one.author, "")),
            f"`{peer_id(one.author)}`",
            f"{one.tokens:,}",
            f"{one.updates:,}",
        )
        for one in ranked[:MOST_CONTRIBUTORS]
    )
    more = ["`distro-peer verify --csv FILE` lists the rest.\n"] * (len(ranked) > MOST_CONTRIBUTORS)
    return ["## Contributors", *_table(("Name", "Peer id", "Tokens", "Updates"), rows), *more]


def _chart(curves: Mapping[str, Curve]) -> str:
    points = [point for curve in curves.values() for point in curve]
    (first, last), (lowest, highest) = ((min(axis), max(axis)) for axis in zip(*points, strict=True))
    right, bottom = _WIDTH - _MARGIN, _HEIGHT - _MARGIN
    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    labels = [(4, _MARGIN, f"{highest:.4g}"), (4, bottom, f"{lowest:.4g}")]
    labels += [(_MARGIN, bottom + 24, f"round {first:,}"), (right - 40, bottom + 24, f"round {last:,}")]
    parts += [f'<text x="{x}" y="{y}">{label}</text>' for x, y, label in labels]
    for at, ((name, curve), colour) in enumerate(zip(curves.items(), ("#4f5ce5", "#d9690b"), strict=False)):
        line = " ".join(
            f"{_MARGIN + (right - _MARGIN) * (round_ - first) / (last - first or 1):.1f},"
            f"{bottom - (bottom - _MARGIN) * (loss - lowest) / (highest - lowest or 1):.1f}"
            for round_, loss in curve
        )
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        parts.append(f'<text x="{_MARGIN + 120 * at}" y="24" fill="{colour}">{name} loss</text>')
    size = f'width="{_WIDTH}" height="{_HEIGHT}" font-family="sans-serif" font-size="12"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{"".join(parts)}</svg>\n'


def write_card(folder: Path, story: Story, metadata: Mapping[str, str]) -> None:
    manifest, block = story.manifest, story.block
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in {**metadata, "tags": ["distro-swarm"]}.items()),
        "---",
        "",
        f"# {_text(manifest.name)}",
        "",
        f"{len(story.credits):,} peers trained this model together with distro-swarm, "
        f"on {block.totals.tokens:,} tokens. These are its weights after round {block.round:,} "
        f"of {last_round(block.standing, manifest.rules):,}.",
        "",
        *_settings(story),
        *_data(story),
        *_results(story),
        *_contributors(story),
        "## How to verify",
        "",
        "The weights follow, bit for bit, from the run's signed log. "
        "Get it from any of the run's nodes, and replay it:",
        "",
        "```sh\ndistro-bootstrap host --join ADDR --home copy   # stop it once it has caught up",
        "distro-peer verify --home copy",
        f"distro-peer export check --home copy --round {block.round} --json\n```",
        *_table(
            ("Name", "Value"),
            (
                ("Run", f"`{manifest.id.hex()}`"),
                ("Seal", f"`{block.id.hex()}`"),
                ("Checksum of the fp32 weights", f"`{story.state.hex()}`"),
            ),
        ),
    ]
    (folder / "README.md").write_text("\n".join(lines), encoding="utf-8")
    if any(story.losses.values()):
        (folder / "loss.svg").write_text(_chart(story.losses))
