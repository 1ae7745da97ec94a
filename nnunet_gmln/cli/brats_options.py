"""Options that `cases`, `import` and `evaluate` share."""

from typing import Annotated

import typer

from nnunet_gmln.brats.editions import EDITIONS

EditionOption = Annotated[
    str | None, typer.Option(help=f"One of {', '.join(EDITIONS)}. By default, from names and labels.")
]
ChannelsOption = Annotated[
    str | None, typer.Option(help="The channels to take, such as t1c,flair. By default, those of BraTS.")
]
RelabelOption = Annotated[
    str | None, typer.Option(help="Map stored labels to the edition's, such as 1:3,2:1,3:2.")
]
TrustScansOption = Annotated[
    bool, typer.Option("--trust-scans", help="Flag a scan whose content looks wrong, instead of refusing it.")
]
WorkersOption = Annotated[
    int | None, typer.Option(min=1, help="Cases at once. By default one a core, up to 8.")
]


def parse_channels(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]
