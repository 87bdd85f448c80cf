"""Key hashing, the key table and the moments of a key, against Python and NumPy references."""

import numba
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamkm.anomaly.config import PARAMETERS, Policy, build_settings
from streamkm.anomaly.keys.moments import MOMENTS, POOLED, predict_values, update_moments, update_pooled
from streamkm.anomaly.keys.store import KeyStore
from streamkm.anomaly.keys.table import KeyTable, find_slot, insert_key
from streamkm.schema.keys import format_keys, hash_keys, normalize_key

UINT64_MASK = 2**64 - 1


@numba.njit(error_model="numpy")
def count_keys(keys, buckets, hashes, start):
    """Count `hashes` from index `start` on, until the table is full. Return the index of the first uncounted one."""
    for i in range(start, len(hashes)):
        slot = find_slot(keys, buckets, hashes[i]) or insert_key(keys, buckets, hashes[i])
        if not slot:
            return i
        keys[slot].count += 1
        keys[slot].last_record = i
    return len(hashes)


@numba.njit(error_model="numpy")
def add_values(moments, pooled, values, limit, memory):
    for i in range(len(values)):
        for j in range(values.shape[1]):
            update_pooled(pooled[0], moments[j], values[i, j])
            update_moments(moments[j], values[i, j], limit, memory)


def learn_values(values, limit=np.inf, memory=1e6):
    """Return the moments of each column of `values`, which is one key, and the pooled moments."""
    moments, pooled = np.zeros(values.shape[1], MOMENTS), np.zeros(1, POOLED)
    add_values(moments, pooled, values, limit, memory)
    return moments, pooled


def predict(moments, pooled):
    """Return the predicted means and standard deviations."""
    predictions = np.empty((len(moments), 2))
    predict_values(moments, pooled.repeat(len(moments)), build_settings(Policy()), predictions)
    return predictions.T


def compute_reference_hash(key):
    value = 0xCBF29CE484222325
    for byte in key.encode():
        value = (value ^ byte) * 0x100000001B3 & UINT64_MASK
    value = (value ^ value >> 32) * 0xD6E8FEB86659FD93 & UINT64_MASK
    return value ^ value >> 32


@given(st.lists(st.text("01-. a\té", max_size=5), max_size=20))
def test_key_hash_is_the_mixed_fnv_hash_of_the_normalized_key(texts):
    expected = [0 if key is None else compute_reference_hash(key) for key in map(normalize_key, texts)]
    assert hash_keys(pa.array(["sliced off", *texts])[1:]).tolist() == expected


def test_numeric_key_is_independent_of_its_column_type():
    columns = [pa.array([value, None]) for value in ("4412000000000016", 4412000000000016, 4412000000000016.0)]
    assert [format_keys(column).to_pylist() for column in columns] == [["4412000000000016", None]] * 3


@pytest.mark.parametrize("stride", [1, 2**40], ids=["distinct buckets", "one bucket"])
def test_slots_match_a_dict(rng, stride):
    all_hashes = np.arange(1, 301, dtype=np.uint64) * np.uint64(stride)
    hashes, table = rng.choice(all_hashes, 400), KeyTable.empty(301, 0, 0)
    count_keys(table.keys, table.buckets, hashes, 0)
    slots = {key_hash: slot for slot, key_hash in enumerate(dict.fromkeys(hashes.tolist()), 1)}
    assert table.find_slots(all_hashes).tolist() == [slots.get(key_hash, 0) for key_hash in all_hashes.tolist()]


def test_key_eviction_matches_an_lru_reference(rng):
    all_hashes = hash_keys(pa.array(map(str, range(3000))))
    hashes, store, memory = all_hashes[rng.zipf(1.2, 20_000) % 3000], KeyStore.empty(1, 0), 100_000
    index = 0
    while (index := count_keys(store.table.keys, store.table.buckets, hashes, index)) < len(hashes):
        store.make_room(memory)

    max_key_count = memory // 2 // store.table.slot_size - 1
    counts, evicted_count = {}, 0
    for key_hash in hashes.tolist():
        if key_hash not in counts and len(counts) == max_key_count:
            counts = dict(list(counts.items())[-(7 * max_key_count // 8) :])
            evicted_count += max_key_count - len(counts)
        counts[key_hash] = counts.pop(key_hash, 0) + 1
    actual_counts = store.table.keys["count"][store.table.find_slots(all_hashes)]
    assert actual_counts.tolist() == [counts.get(key_hash, 0) for key_hash in all_hashes.tolist()]
    assert store.evicted_count == evicted_count > 1000


def test_key_moments_match_the_reference(rng):
    values = rng.normal(rng.normal(0, 50, 8), 2, (100, 8))
    moments = learn_values(values)[0]
    variances = values.var(axis=0, ddof=1)
    np.testing.assert_allclose(moments["mean"], values.mean(axis=0))
    np.testing.assert_allclose(moments["variance"], variances)
    np.testing.assert_allclose(moments["step_ratio"], (np.diff(values, axis=0) ** 2).mean(0) / variances, rtol=1e-4)


def test_key_mean_is_an_ewma_beyond_its_memory():
    values = np.repeat([0.0, 1.0], [50, 30])[:, None]
    assert learn_values(values, memory=50.0)[0]["mean"][0] == pytest.approx(1 - (1 - 1 / 50) ** 30)


def test_key_mean_learns_a_clipped_deviation():
    assert learn_values(np.append(np.zeros(9), 1e9)[:, None], limit=3.0)[0]["mean"][0] == pytest.approx(3 / 10)


def test_pooled_variances_estimate_the_random_effects_model(rng):
    key_means = rng.normal(100, 5, 1000)
    pooled = learn_values(rng.normal(key_means, 2, (20, 1000)))[1][0]
    assert pooled["mean"] == pytest.approx(key_means.mean(), abs=0.1)
    assert pooled["within_variance"] == pytest.approx(4, rel=0.05)
    assert pooled["variance"] == pytest.approx(4 + key_means.var(), rel=0.05)


@pytest.mark.parametrize("count", [1, 2, 5, 50])
def test_prediction_is_the_normal_posterior_predictive(rng, count):
    values = rng.normal(rng.normal(100, 5, 500), 2, (count, 500))
    pooled = np.array([(1000, 100, 4 + 25, 1000, 4, 2)], POOLED)
    moments = learn_values(values)[0]
    prior_count = PARAMETERS.keys.prior_count
    borrowed = np.minimum(4, 16 * values.var(axis=0, ddof=1)) if count >= 4 else 4
    variances = (count * values.var(axis=0) + prior_count * borrowed) / (count - 1 + prior_count)
    prior_variances = np.maximum(25, (values.mean(axis=0) - 100) ** 2)
    precisions = 1 / prior_variances + count / variances
    means = (100 / prior_variances + values.sum(axis=0) / variances) / precisions
    np.testing.assert_allclose(predict(moments, pooled), [means, np.sqrt(variances + 1 / precisions)], rtol=1e-6)


def test_unknown_key_is_predicted_by_the_pooled_moments():
    pooled = np.array([(1000, 100, 25, 1000, 4, 2)], POOLED)
    assert predict(np.zeros(1, MOMENTS), pooled).tolist() == [[100], [5]]
