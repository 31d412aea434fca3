"""Annotation files: ActivityNet's JSON, or a table."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ds_train.errors import UserError
from ds_train.models.detection.data.labels import Action, Labelled
from ds_train.models.detection.data.table import read_table
from ds_train.models.detection.data.text import listed, read_text, tidy
from ds_train.storage.json_text import parse_json

Amount = Annotated[float, Field(ge=0)] | None


class _Entry(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)


class _Annotation(_Entry):
    segment: tuple[float, float]
    label: Annotated[str, Field(pattern=r"\S")]


class _Video(_Entry):
    subset: str | None = None
    duration: Amount = None
    frame: Amount = None
    fps: Amount = None
    annotations: list[_Annotation] | None = None


class _File(_Entry):
    database: dict[str, _Video]


def read_annotations(path: Path) -> list[Labelled]:
    videos = _read_json(path) if path.suffix.lower() == ".json" else read_table(path)
    if not videos:
        raise UserError(f"{path} names no video.")
    return videos


def _read_json(path: Path) -> list[Labelled]:
    try:
        content = _File.model_validate(parse_json(read_text(path)))
    except ValidationError as error:
        lines = [
            f"{'.'.join(map(str, each['loc'])) or 'the file'}: "
            + ("expected an object." if each["type"] == "model_type" else f"{each['msg']}.")
            for each in error.errors()
        ]
        raise UserError(listed(f"{path} is not in ActivityNet's format:", lines)) from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    return [
        Labelled(
            name,
            f"database.{name}",
            video.subset,
            video.duration or None,
            video.frame or (video.fps or 0) * (video.duration or 0) or None,
            [
                Action(*each.segment, tidy(each.label), f"database.{name}.annotations.{number}")
                for number, each in enumerate(video.annotations or [])
            ],
        )
        for name, video in content.database.items()
    ]
