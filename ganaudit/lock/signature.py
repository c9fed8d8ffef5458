"""Card signatures: an in-toto statement about the audited checkpoints, in a DSSE envelope."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ganaudit.runtime.errors import ConfigurationError, DataError, require_extra, wrap_errors
from ganaudit.runtime.files import read_bounded_bytes
from ganaudit.schema.card import MAX_CARD_BYTES, Card
from ganaudit.verdict.judgement import parse_stored_card

if TYPE_CHECKING:
    from securesystemslib.signer import Signer

logger = logging.getLogger(__name__)

PAYLOAD_TYPE = "application/vnd.in-toto+json"
PREDICATE_TYPE = "urn:ganaudit:card"
# By kind of run. A sample set is not a single file, so its digest is computed from its pixels.
_DIGEST_ALGORITHMS = {"weights": "sha256", "samples": "ganauditPixels"}
_MAX_KEY_BYTES = 2**20


def get_signature_path(card_path: Path) -> Path:
    return card_path.with_suffix(".intoto.jsonl")


def load_signer(key_path: Path) -> Signer:
    """Return a signer for the unencrypted PEM private key at `key_path`.

    Raises:
        ConfigurationError: If the key is invalid, or the `sign` extra is not installed.
    """
    with require_extra("sign", "Signing"):
        from cryptography.hazmat.primitives.serialization import load_pem_private_key
        from securesystemslib.signer import CryptoSigner
    fix = "Pass an unencrypted private key in PEM: openssl genpkey -algorithm ed25519."
    with wrap_errors(f"{key_path} is not a signing key", fix, ConfigurationError):
        pem = read_bounded_bytes(key_path, _MAX_KEY_BYTES)
        return CryptoSigner(load_pem_private_key(pem, password=None))


def sign_card(card: Card, signer: Signer) -> str:
    """Return the signed DSSE envelope for `card`, as one line of JSON."""
    from securesystemslib.dsse import Envelope

    envelope = Envelope(json.dumps(_build_statement(card)).encode(), PAYLOAD_TYPE, {})
    envelope.sign(signer)
    return json.dumps(envelope.to_dict()) + "\n"


def find_signature_error(card: Card, signature_path: Path, public_key_path: Path) -> str | None:
    """Verify that `signature_path` is a signature of `card` under the key at `public_key_path`.

    Returns:
        The reason why verification failed, or None if the signature is valid.

    Raises:
        ConfigurationError: If the key is invalid, or the `sign` extra is not installed.
        DataError: If the signature file is not a DSSE envelope.
    """
    with require_extra("sign", "Checking a signature"):
        from cryptography.hazmat.primitives.serialization import load_pem_public_key
        from securesystemslib.dsse import Envelope
        from securesystemslib.exceptions import VerificationError
        from securesystemslib.signer import SSlibKey
    fix = "Pass the public key, in PEM: openssl pkey -in KEY -pubout."
    with wrap_errors(f"{public_key_path} cannot be read as a public key", fix, ConfigurationError):
        pem = read_bounded_bytes(public_key_path, _MAX_KEY_BYTES)
        public_key = SSlibKey.from_crypto(load_pem_public_key(pem))
    if not signature_path.exists():
        return (
            f"the signature {signature_path} is missing; `ganaudit evaluate --sign KEY` writes one"
        )

    fix = "Restore the file that the audit wrote."
    with wrap_errors(f"{signature_path} is not a signature", fix, DataError):
        content = read_bounded_bytes(signature_path, 2 * MAX_CARD_BYTES)
        envelope = Envelope.from_dict(json.loads(content))
        try:
            envelope.verify([public_key], threshold=1)
        except VerificationError:
            return (
                f"the signature {signature_path} does not match the key {public_key_path}, or was "
                "edited"
            )
        statement = json.loads(envelope.payload)
        if (envelope.payload_type, statement["predicateType"]) != (PAYLOAD_TYPE, PREDICATE_TYPE):
            return f"the payload of the signature {signature_path} is not a card"
    if parse_stored_card(statement["predicate"], signature_path) != card:
        return f"the card differs from the payload of {signature_path}: it was edited since signing"
    logger.info("Verified the signature %s", signature_path)
    return None


def _build_statement(card: Card) -> dict[str, Any]:
    """Return an in-toto statement whose subjects are the runs and whose predicate is `card`."""
    return {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [
            {"name": run.path, "digest": {_DIGEST_ALGORITHMS[run.kind]: run.digest}}
            for run in card.evidence.runs
        ],
        "predicateType": PREDICATE_TYPE,
        "predicate": card.model_dump(mode="json"),
    }
