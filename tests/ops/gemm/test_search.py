"""The search prices few configs, and must find what pricing them all would."""

import dataclasses

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from warpsmith.ops.gemm.hopper import search
from warpsmith.ops.gemm.hopper.choice import candidates
from warpsmith.ops.gemm.hopper.cost import Features, price
from warpsmith.runtime.device import H100, SMALL_H100

DEVICES = (H100, SMALL_H100, dataclasses.replace(H100, name="H20", sms=78, bandwidth=4e12))


def sizes(unit, most_bits):
    return st.floats(0, most_bits).map(lambda bits: unit * int(2**bits))


pitches = st.sampled_from([128, 64, 16, -128, -16])
features = st.builds(
    Features,
    batch=st.sampled_from([1, 1, 1, 3, 256]),
    m=sizes(8, 13),
    n=sizes(8, 14),
    depth=sizes(128, 11),
    itemsize=st.just(2),
    out_itemsize=st.sampled_from([2, 4]),
    a_pitch=pitches,
    b_pitch=pitches,
    heavy_epilogue=st.integers(0, 2),
    by_rows=st.booleans(),
)
pieces = st.lists(sizes(8, 10), min_size=2, max_size=3).map(tuple)
parts = st.just(search.WHOLE) | pieces.map(search.Parts) | pieces.map(lambda widths: search.Parts((), widths))


@settings(max_examples=200)
@given(features, parts, st.sampled_from(DEVICES), st.sampled_from([(), (("tile_m", 128), ("tile_n", 256))]))
def test_no_price_is_below_its_floor_and_the_cheapest_is_found(features, parts, device, fixed):
    among = candidates(features.itemsize, features.transposed, features.heavy_epilogue, device, fixed)
    padded = parts.padding(features, among.table)
    prices = price(padded, among.table, device)
    assert (among.floor(padded) < prices).all()
    assert among.cheapest(features, parts) == among.configs[prices.argmin()]


def test_few_are_priced_for_a_models_shapes(monkeypatch):
    priced = []
    monkeypatch.setattr(search, "price", lambda *given: priced.append(len(given[1].stages)) or price(*given))
    among = candidates(2, (False, False), 0, H100, ())
    tokens = range(8, 8192, 200)
    for m in tokens:
        among.cheapest(Features(1, m, 5632, 4096, 2, 2, 128, 128, 0, True))
    assert np.sum(priced) / len(tokens) < len(among.configs) / 50
