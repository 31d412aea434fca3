"""Draws the contact sheet of `ds-train scan`: a grid with one captioned thumbnail for each recording."""

import io
import itertools
import logging
import math
from pathlib import Path

from PIL import Image, ImageDraw

from ds_train.commands.scan.command import THUMBNAIL_SIZE, Finding
from ds_train.commands.scan.report import printable
from ds_train.storage.ownership import check_output, why_not_writable
from ds_train.storage.writing import atomic_write

log = logging.getLogger(__name__)

CAPTION_HEIGHT, GAP = 16, 6


def choose_sheet(given: Path | None) -> Path:
    """Return the given path once it is checked, or else a default name that replaces no user's file."""
    if given:
        check_output(given)
        return given
    endings = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    paths = (Path(f"contact_sheet{ending}.jpg") for ending in endings)
    return next(path for path in paths if not why_not_writable(path))


def write_contact_sheet(findings: list[Finding], path: Path) -> Path | None:
    """Write the sheet and return its path. A sheet that cannot be written does not fail the scan."""
    images = {found.name: Image.open(io.BytesIO(found.thumbnail)) for found in findings if found.thumbnail}
    if not images:
        return None
    columns = math.ceil(math.sqrt(len(images)))
    rows, height = math.ceil(len(images) / columns), max(image.height for image in images.values())
    cell_width, cell_height = THUMBNAIL_SIZE + GAP, height + CAPTION_HEIGHT + GAP
    sheet = Image.new("RGB", (columns * cell_width + GAP, rows * cell_height + GAP), "#202020")
    pen = ImageDraw.Draw(sheet)
    for number, (name, image) in enumerate(images.items()):
        left, top = GAP + number % columns * cell_width, GAP + number // columns * cell_height
        sheet.paste(image, (left + (THUMBNAIL_SIZE - image.width) // 2, top + height - image.height))
        caption = printable(name)
        while pen.textlength(caption) > THUMBNAIL_SIZE:
            caption = "..." + caption[4:]  # Each round drops one more character from the front.
        pen.text((left + THUMBNAIL_SIZE // 2, top + height + 2), caption, anchor="ma")  # "ma" is top centre.
    try:
        with atomic_write(path) as partial:
            sheet.save(partial, quality=90)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        log.warning("The contact sheet cannot be written to %s: %s. Choose another --sheet.", path, reason)
        return None
    return path
