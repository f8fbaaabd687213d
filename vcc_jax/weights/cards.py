"""The JSON files that describe published weights, and lie beside them."""

import json
from pathlib import Path
from typing import Any

from vcc_jax.errors import UserError

MODEL_CARD = "config.json"  # timm's or Hugging Face's.
PREPROCESSOR_CARD = "preprocessor_config.json"  # Hugging Face's.


def read_card(path: Path) -> dict[str, Any]:
    """Empty if there is none."""
    if not path.is_file():
        return {}
    try:
        card = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path}, which should describe the weights, is not JSON: {error}") from error
    return card if isinstance(card, dict) else {}
