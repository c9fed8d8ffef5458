"""The base class of every stored or user-supplied model, with its validation and digest."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from ganaudit.runtime.errors import AuditError, ConfigurationError, DataError, wrap_errors
from ganaudit.runtime.files import compute_digest, read_bounded_bytes

MAX_TOML_BYTES = 2**20
_MAX_REPORTED_ERRORS = 3


class FrozenModel(BaseModel):
    """An immutable model that rejects unknown keys, NaN and infinity."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def validate_input(
        cls, values: Any, source: object, error_class: type[AuditError] = ConfigurationError
    ) -> Self:
        """Return a model built from the user-supplied `values`, or raise `error_class`.

        Args:
            values: The unvalidated fields, usually a dict.
            source: The origin of `values`, such as a path. It prefixes the error message.
            error_class: The exception to raise for invalid values.

        Raises:
            AuditError: An `error_class` that lists the first three validation errors.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            details = error.errors()[:_MAX_REPORTED_ERRORS]
            message = "; ".join(cls._describe_validation_error(detail) for detail in details)
            raise error_class(f"{source}: {message}.") from None

    @classmethod
    def validate_stored_values(
        cls, values: Any, source: object, error_class: type[AuditError] = DataError
    ) -> Self:
        """Return a model built from stored `values`. The arguments are as in `validate_input`.

        Raises:
            AuditError: An `error_class`. An unknown key is never ignored, because a later version
                may have written it with a meaning that affects the result.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            for detail in error.errors():
                if detail["type"] == "extra_forbidden":
                    raise error_class(
                        f"{source} contains the unknown key {detail['loc'][-1]}. If a newer "
                        "version wrote the key, upgrade ganaudit."
                    ) from None
        return cls.validate_input(values, source, error_class)

    def escape_surrogates(self) -> Self:
        """Return a JSON-encodable copy, with the surrogates of non-UTF-8 file names escaped."""
        return self.model_validate(_escape_surrogates(self.model_dump()))

    def compute_content_digest(self, **dump_options: Any) -> str:
        """Return the SHA-256 of the fields, selected by `model_dump`'s `dump_options`.

        Fields at their default values are omitted, so adding a field changes no stored digest.
        """
        content = self.model_dump(mode="json", exclude_defaults=True, **dump_options)
        return compute_digest(json.dumps(content, sort_keys=True))

    @classmethod
    def _describe_validation_error(cls, detail: Any) -> str:
        key = ".".join(map(str, detail["loc"]))
        if detail["type"] == "extra_forbidden":
            if len(detail["loc"]) > 1:
                return f"unknown key {key}"
            return f"unknown key {key} (known: {', '.join(cls.model_fields)})"
        message = detail["msg"].removeprefix("Value error, ")
        return f"{key}: {message}" if key else str(message)


def read_toml(path: Path) -> dict[str, Any]:
    """Return the parsed contents of the TOML file at `path`.

    Raises:
        ConfigurationError: The file is unreadable, or is not TOML in UTF-8.
    """
    fix = "Pass a TOML file in UTF-8."
    with wrap_errors(f"{path} cannot be read", fix, ConfigurationError):
        return tomllib.loads(read_bounded_bytes(path, MAX_TOML_BYTES).decode("utf-8-sig"))


def normalize_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with lower-case keys, and underscores instead of hyphens and spaces."""
    return {re.sub("[- ]", "_", key.lower()): value for key, value in settings.items()}


def _escape_surrogates(value: Any) -> Any:
    if isinstance(value, dict):
        return {_escape_surrogates(key): _escape_surrogates(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape_surrogates(item) for item in value]
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    return value
