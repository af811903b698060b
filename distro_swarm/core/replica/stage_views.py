"""A whole model's checkpoints as a stage peer would write them, so that it can fetch its stage alone."""

from collections.abc import Iterable

from ...ledger.chain import stage_views
from ...protocol.manifest import Manifest
from ...protocol.records import Checkpoint
from ...store.blobs import BlobStore


class StageViews:
    def __init__(self, manifest: Manifest, blobs: BlobStore, served: dict[bytes, bytes]) -> None:
        """It keeps `served` filled with the views' records and their blobs' indexes, by hash."""
        self._manifest, self._blobs, self._served = manifest, blobs, served
        self._views: dict[bytes, list[tuple[Checkpoint, bytes]]] = {}  # by the whole checkpoint's id
        self._wholes: dict[bytes, bytes] = {}  # weights, by a stage's

    def follow(self, checkpoints: Iterable[Checkpoint]) -> None:
        wholes = [one for one in checkpoints if not one.stage] if self._manifest.stages else []
        views, self._wholes = {}, {}
        for one in wholes:
            if one.id in self._views:
                views[one.id] = self._views[one.id]
            elif index := self._blobs.index(one.weights):
                views[one.id] = [
                    (view, own.encode()) for view, own in stage_views(one, index, self._manifest)
                ]
            self._wholes |= {view.weights: one.weights for view, _ in views.get(one.id, ())}
        self._views = views
        self._served.clear()
        for view, own in (pair for pairs in views.values() for pair in pairs):
            self._served |= {view.id: view.encode(), view.weights: own}

    def of(self, checkpoint: Checkpoint, stage: int) -> Checkpoint | None:
        if checkpoint.stage == stage:
            return checkpoint
        return next((view for view, _ in self._views.get(checkpoint.id, ()) if view.stage == stage), None)

    def whole_of(self, weights: bytes) -> bytes:
        return self._wholes.get(weights, weights)
