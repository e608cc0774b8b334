"""What a nightly run is asked to do, and the fingerprints by which a repeated request is recognised."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, Protocol

from cate_spark.config.operations import Operations
from cate_spark.ledger.runs import (
    Manifest,
)
from cate_spark.nightly.answer_tables import (
    VendorLocations,
    locations_with_files,
)
from cate_spark.nightly.platform import Platform
from cate_spark.registry.store import Deployment, ModelStore


class NightSettings(Protocol):
    """Tonight's config. `deploy` returns a stored version of the model with this config applied to it."""

    @property
    def operations(self) -> Operations: ...

    def deploy(
        self, store: ModelStore, name: str | None, night_before: Mapping[str, Any] | None
    ) -> Deployment: ...


@dataclass(frozen=True)
class NightRequest:
    """The arguments of the `score` command. `incoming`, `model` and `output` are locations."""

    config: NightSettings
    incoming: str
    model: str
    output: str
    run_id: str
    run_date: date
    responses: tuple[str, ...] = ()
    model_version: str | None = None
    dry_run: bool = False
    allow_future_date: bool = False
    allow_similar_ids: bool = False
    vendor_files: VendorLocations = ()
    corrections: VendorLocations = ()
    dropped_products: tuple[str, ...] = ()  # those whose open orders the user gives up
    is_dated_by_clock: bool = False  # whether the user gave neither a run id nor a date


def at_snapshots(platform: Platform, request: NightRequest) -> NightRequest:
    """Returns the request with each catalog table pinned to its current snapshot."""
    return replace(
        request,
        incoming=platform.pinned(request.incoming),
        responses=tuple(map(platform.pinned, request.responses)),
        vendor_files=[(product, platform.pinned(location)) for product, location in request.vendor_files],
        corrections=[(product, platform.pinned(location)) for product, location in request.corrections],
    )


def fingerprints(platform: Platform, request: NightRequest) -> dict[str, Any]:
    """Returns the manifest's `inputs`, which identify the content of every table that the night reads."""
    by_kind = {"vendor_files": locations_with_files(request.vendor_files), "corrections": request.corrections}
    return {
        "incoming": platform.fingerprint(request.incoming),
        "responses": list(map(platform.fingerprint, request.responses)),
        **{
            kind: [{"product": product} | platform.fingerprint(location) for product, location in locations]
            for kind, locations in by_kind.items()
            if locations
        },
    }


def has_same_inputs(platform: Platform, request: NightRequest, earlier: Manifest) -> bool:
    def digests(inputs: dict[str, Any]) -> list[list[str]]:
        kinds = (
            [inputs["incoming"]],
            [*inputs["responses"], *inputs.get("vendor_files", ())],
            inputs.get("corrections", ()),
        )
        return [sorted(each["digest"] for each in tables) for tables in kinds]

    return digests(fingerprints(platform, request)) == digests(earlier["inputs"])
