"""The base of every class of settings, which turns a bad argument into a plain message."""

import difflib
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Strict, ValidationError

from lm_eval_tcr.errors import TcrError, first_fault


def as_whole(value: Any) -> Any:
    """lm-eval reads `-1` and `1e3` on its command line as floats."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


# Strict, so that neither `true` nor a text passes for a number.
Whole = Annotated[int, Strict(), BeforeValidator(as_whole)]
Number = Annotated[float, Strict()]


class Options(BaseModel):
    """Arguments by name, checked before a model is loaded. A mistake raises `TcrError`."""

    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())
    # Completes "`x` is not ...".
    one_of_them: ClassVar[str] = "a setting"

    def __init__(self, /, **given: Any) -> None:
        for name in given:
            if name not in self.names():
                raise self.unknown(name)
        try:
            super().__init__(**given)
        except ValidationError as error:
            fault = first_fault(error)
            raise TcrError(fault if fault.endswith("?") else f"{fault}.") from None

    @classmethod
    def names(cls) -> list[str]:
        return list(cls.model_fields)

    @classmethod
    def unknown(cls, name: str, others: Iterable[str] = ()) -> TcrError:
        """`others` are further names that the user may have meant."""
        close = difflib.get_close_matches(name, [*cls.names(), *others], n=1)
        fix = f"Did you mean `{close[0]}`?" if close else f"Choose from: {', '.join(cls.names())}."
        return TcrError(f"`{name}` is not {cls.one_of_them}. {fix}")
