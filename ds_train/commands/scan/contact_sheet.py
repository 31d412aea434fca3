"""The contact sheet of `ds-train scan`: one frame of each recording, with its name."""

import io
import itertools
import logging
import math
from pathlib import Path

from PIL import Image, ImageDraw

from ds_train.commands.scan.command import TILE, Finding
from ds_train.storage.ownership import check_output, obstacle_at
from ds_train.storage.writing import atomic_write

log = logging.getLogger(__name__)

CAPTION, GAP = 16, 6


def choose_sheet(given: Path | None) -> Path:
    """Check the name that the user gave, or find a default that replaces no file of theirs."""
    if given:
        check_output(given)
        return given
    endings = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    paths = (Path(f"contact_sheet{ending}.jpg") for ending in endings)
    return next(path for path in paths if not obstacle_at(path))


def write_contact_sheet(findings: list[Finding], path: Path) -> Path | None:
    """Write the sheet and return its path. A sheet that cannot be written does not fail the scan."""
    if not (tiles := [(finding.name, finding.tile) for finding in findings if finding.tile]):
        return None
    images = [Image.open(io.BytesIO(tile)) for _, tile in tiles]
    columns, height = math.ceil(math.sqrt(len(tiles))), max(image.height for image in images)
    cell = TILE + GAP, height + CAPTION + GAP
    sheet = Image.new(
        "RGB", (columns * cell[0] + GAP, math.ceil(len(tiles) / columns) * cell[1] + GAP), "#202020"
    )
    pen = ImageDraw.Draw(sheet)
    for number, ((name, _), image) in enumerate(zip(tiles, images, strict=True)):
        left, top = GAP + number % columns * cell[0], GAP + number // columns * cell[1]
        sheet.paste(image, (left + (TILE - image.width) // 2, top + height - image.height))
        caption = name if name.isprintable() else repr(name)
        while pen.textlength(caption) > TILE:
            caption = "..." + caption[4:]
        pen.text((left + TILE // 2, top + height + 2), caption, anchor="ma")
    try:
        with atomic_write(path) as partial:
            sheet.save(partial, quality=90)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        log.warning("The contact sheet cannot be written to %s: %s. Choose another --sheet.", path, reason)
        return None
    return path
