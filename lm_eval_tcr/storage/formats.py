"""The base of every stored format. Each format is a pydantic model in this package.

Files of a released version must open in every later release. To change a format, raise its
`VERSION` and convert the older data in its `migrated`.
"""

import json
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from lm_eval_tcr.errors import TcrError, first_fault

_File = TypeVar("_File", bound="Versioned")


class FormatError(TcrError):
    """Data that isn't of its format. The message is the fault alone, without the file's name."""


class VersionError(FormatError):
    """Data of a version that this release doesn't know."""


class Stored(BaseModel):
    """A part of a stored file."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), ser_json_inf_nan="constants")

    def to_json(self) -> dict[str, Any]:
        """Fields that were never set stay out, so that earlier releases can read the file."""
        return self.model_dump(by_alias=True, exclude_unset=True)


class Versioned(Stored):
    """A whole JSON file, or one line of a JSONL file. It is stored with a field `format`."""

    VERSION: ClassVar[int] = 1

    @classmethod
    def migrated(cls, data: dict[str, Any], version: Any) -> dict[str, Any]:
        """`data` of another version, in the shape of this one."""
        raise VersionError(f"it has format {version!r}, and this release reads {cls.VERSION}")

    @classmethod
    def from_json(cls: type[_File], data: Any) -> _File:
        if not isinstance(data, dict) or "format" not in data:
            raise FormatError("it is not a JSON object with a `format`")
        fields = {name: value for name, value in data.items() if name != "format"}
        if data["format"] != cls.VERSION:
            fields = cls.migrated(fields, data["format"])
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise FormatError(first_fault(error)) from None

    @classmethod
    def read(cls: type[_File], path: Path) -> _File:
        try:
            return cls.from_json(json.loads(path.read_bytes()))
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise TcrError(f"{path} can't be read: {cause}.") from None

    def to_json(self) -> dict[str, Any]:
        return {"format": self.VERSION} | super().to_json()

    def to_bytes(self, indent: int | None = None) -> bytes:
        return (json.dumps(self.to_json(), indent=indent) + "\n").encode()
