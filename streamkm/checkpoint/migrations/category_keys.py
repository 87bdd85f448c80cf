"""The category keys of formats 1 and 2. Format 1 hashed a category's exact text, and format 2 its normal form."""

import hashlib
import re
import unicodedata
from typing import Any

import numpy as np

from streamkm.checkpoint.migrations.format_2 import Data

#: A categorical feature has this many scaled coordinates: its rarity, followed by its code.
COORDINATES_PER_CATEGORY = 5
#: For each struct of format 2, the arrays whose rows start with the keys of the categorical features.
_FEATURE_ARRAYS = {
    "Recent": ("raw",),
    "Steady": ("surge_sample", "surge_former"),
    "Alerts": ("raw",),
    "Marks": ("raw",),
    "Region": ("center",),
    "NotedAlert": ("raw",),
}
_INTEGER_WITH_FRACTION = re.compile(r"(-?\d+)\.0+", re.ASCII)


def compute_aliases(categorical_features: list[Any], names: dict[float, str]) -> dict[float, float]:
    """Map the format 2 key of each category in `names` to its format 1 key, where the two differ."""
    aliases: dict[float, float] = {}
    for feature in categorical_features:
        for old_key, text in names.items():
            normal_form = _normalize_text(text)
            new_key = _hash_text(feature, normal_form)
            if normal_form and _hash_text(feature, text) == old_key and new_key not in names:
                aliases.setdefault(new_key, old_key)
    return aliases


def replace_aliased_keys(structs: list[tuple[str, Data]], aliases: dict[float, float], categorical_count: int) -> None:
    """Replace each format 1 key in `structs` by its format 2 key, except in `code_keys`.

    The centroids are means of coordinates that were computed from the format 1 keys, so those remain the code keys.
    """
    new_keys = {old_key: new_key for new_key, old_key in aliases.items()}
    replace_keys = np.vectorize(lambda key: new_keys.get(key, key), otypes=[float])
    all_counts = [struct for name, struct in structs if name == "Counts"]
    for name, struct in structs:
        for key in _FEATURE_ARRAYS.get(name, ()):
            struct[key][..., :categorical_count] = replace_keys(struct[key][..., :categorical_count])
        if name in ("Recent", "Baseline"):
            struct["names"] = {new_keys.get(key, key): text for key, text in struct["names"].items()}
        elif name == "Region":
            struct["categories"] = [sorted(replace_keys(keys).tolist()) for keys in struct["categories"]]
        elif name == "Counts":
            struct["keys"] = replace_keys(struct["code_keys"])
            _sort_arrays(struct, "keys", "counts", "code_keys")
        elif name == "Scaling":
            _add_later_categories(struct, all_counts, list(new_keys))
            struct["category_keys"] = replace_keys(struct["code_keys"])
            _sort_arrays(struct, "category_keys", "rarities", "code_keys")


def _add_later_categories(scaling: Data, all_counts: list[Data], old_keys: list[float]) -> None:
    """Add those of `old_keys` that were first counted after `scaling` was fixed, with the rarity of an unseen value."""
    for counts, unseen_rarity in zip(all_counts, scaling["unseen"], strict=True):
        keys = np.setdiff1d(np.intersect1d(counts["code_keys"], old_keys), scaling["code_keys"])
        scaling["code_keys"] = np.append(scaling["code_keys"], keys)
        scaling["rarities"] = np.append(scaling["rarities"], np.full(len(keys), unseen_rarity))


def _sort_arrays(struct: Data, *keys: str) -> None:
    """Sort the arrays under `keys` by the first of them."""
    order = np.argsort(struct[keys[0]])
    struct.update({key: struct[key][order] for key in keys})


def compute_codes(keys: np.ndarray) -> np.ndarray:
    """Return the code coordinates of each of `keys`: its second to fifth bytes, centered and scaled."""
    shifts = 8 * np.arange(1, COORDINATES_PER_CATEGORY)
    codes: np.ndarray = (((keys.astype(np.int64)[:, None] >> shifts) & 255) - 127.5) / 148
    return codes


def _normalize_text(text: str) -> str:
    text = text.strip()
    integer = _INTEGER_WITH_FRACTION.fullmatch(text)
    return unicodedata.normalize("NFKC", integer[1] if integer else text).casefold()


def _hash_text(feature: Any, text: str) -> float:
    digest = hashlib.blake2b(f"{feature}\0{text}".encode(errors="replace"), digest_size=6).digest()
    return float(int.from_bytes(digest))
