"""Where a model's requests go when they name no version."""

from typing import Annotated

from msgspec import Meta, Struct

Weight = Annotated[float, Meta(ge=0, le=1_000_000)]


class Traffic(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, rename="camel"):
    weights: Annotated[
        dict[str, Weight], Meta(description="By version, its part of their sum. Empty: the default gets all.")
    ] = {}
    shadow: Annotated[str | None, Meta(description="The version that gets copies, and answers nobody.")] = None
    tolerance: Annotated[
        float, Meta(ge=0, le=1e300, description="A float of the shadow's may be off by this times (1 + its size).")
    ] = 1e-4
    ignore_top_class: Annotated[bool, Meta(description="For outputs that are not class scores.")] = False
