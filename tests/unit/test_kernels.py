"""The fast kernels, each against the slow and obvious way."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cate_spark.data.column import FREE, NOT_BOUGHT, Column, EdgeSearch
from cate_spark.data.encoder import EncodedBatch
from cate_spark.model.trees import forest as tree_kernels
from cate_spark.model.trees.forest import LEAF, Forest
from cate_spark.model.trees.leaf_masks import LeafMasks

COLUMNS = tuple(Column(f"x{index}", product, "category") for index, product in enumerate([FREE, 0, 0, 1]))


def random_forest(rng, sizes, outputs):
    """Its splits are thresholds and arbitrary sets, in trees of any shape."""
    column, children = [LEAF] * len(sizes), [0] * len(sizes)
    for root, size in enumerate(sizes):
        leaves = [root]
        while len(leaves) < size:
            node = leaves.pop(rng.integers(len(leaves)))
            column[node], children[node] = rng.integers(len(COLUMNS)), len(column)
            leaves += [len(column), len(column) + 1]
            column, children = [*column, LEAF, LEAF], [*children, 0, 0]
    nodes, left = len(column), np.array(children)
    thresholds = np.arange(256) < rng.integers(257, size=(nodes, 1))
    sets = np.where(rng.random((nodes, 1)) < 0.5, thresholds, rng.random((nodes, 256)) < 0.5)
    values, baseline = rng.normal(size=nodes), rng.normal(size=outputs)
    return Forest(
        np.arange(len(sizes)), np.array(column), np.packbits(sets, axis=1), left, left + 1, values, baseline
    )


def walk(forest, codes):
    goes_left, records = np.unpackbits(forest.goes_left, axis=1), np.arange(codes.shape[1])
    logits = np.tile(forest.baseline, (len(records), 1))
    for tree, root in enumerate(forest.roots):
        node = np.full(len(records), root)
        while (is_split := forest.column[node] != LEAF).any():
            left = goes_left[node, codes[forest.column[node], records]]
            node = np.where(is_split, np.where(left, forest.left[node], forest.right[node]), node)
        logits[:, tree % len(forest.baseline)] += forest.value[node]
    return logits


def random_case(sizes, outputs, records):
    rng = np.random.default_rng(records)
    forest, held = random_forest(rng, sizes, outputs), rng.random((2, records)) < 0.3
    codes = rng.integers(252, size=(len(COLUMNS), records))
    batch = EncodedBatch(COLUMNS, codes.astype(float), np.ones_like(held), held & False, np.ones(records))
    return forest, batch, held


every_shape = pytest.mark.parametrize(
    ("sizes", "outputs", "records"),
    [([1], 1, 5), ([2], 1, 1), ([32, 1, 17], 3, 0), ([3, 32, 9, 1], 2, 77), ([5, 32, 16] * 25, 3, 9001)],
)


@pytest.fixture
def compiled():
    pytest.importorskip("numba")
    return tree_kernels.compiled_kernel()


@every_shape
def test_the_masks_reach_the_leaves_that_a_walk_does(sizes, outputs, records):
    forest, batch, held = random_case(sizes, outputs, records)
    logits = forest.logits(batch, held, LeafMasks)
    expected = walk(forest, np.where(batch.visible(held), batch.values.astype(int), NOT_BOUGHT))
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-12)
    np.testing.assert_array_equal(forest.logits(batch.take(slice(3)), held[:, :3]), logits[:3])


@every_shape
def test_numba_and_numpy_agree_to_the_last_bit(compiled, sizes, outputs, records):
    forest, batch, held = random_case(sizes, outputs, records)
    assert compiled.__name__ == "LeafMoves"
    assert forest.logits(batch, held, compiled).tobytes() == forest.logits(batch, held, LeafMasks).tobytes()


def test_a_forest_travels_without_its_compiled_kernel(compiled):
    forest, batch, held = random_case([3, 9], 1, 20)
    logits, pickled = forest.logits(batch, held, compiled), pickle.dumps(forest)
    assert b"leaf_moves" not in pickled
    np.testing.assert_array_equal(pickle.loads(pickled).logits(batch, held), logits)


@pytest.mark.parametrize(
    ("setting", "last"),
    [
        ("", "LeafMoves"),
        ("sys.modules['numba'] = None", "LeafMasks"),
        ("os.environ['NUMBA_DISABLE_JIT'] = '1'", "LeafMasks"),
    ],
)
def test_only_long_work_turns_to_numba_and_only_if_it_compiles(compiled, setting, last, pytestconfig):
    script = f"""import os, sys
{setting}
from cate_spark.model.trees.forest import kernel_for
print(kernel_for(10**8).__name__, bool(sys.modules.get('numba')), kernel_for(2 * 10**8).__name__)
print(bool(sys.modules.get('numba')))"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath, text=True)
    assert printed.split() == ["LeafMasks", "False", last, str(last == "LeafMoves")]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    odd=st.lists(st.floats(allow_nan=False, allow_infinity=False), max_size=20),
    crowd=st.integers(0, 42),
    centre=st.sampled_from([0.0, -3.5, 19_000.0, 1e300]),
    spread=st.sampled_from([1e-300, 1e-9, 1.0, 1e9]),
)
def test_the_edge_search_equals_a_binary_search(odd, crowd, centre, spread):
    rng = np.random.default_rng(crowd)
    edges = np.unique([*odd, *rng.normal(centre, spread, crowd)])
    with np.errstate(over="ignore"):
        beside = [*np.nextafter(edges, np.inf), *np.nextafter(edges, -np.inf)]
    values = np.array([*edges, *beside, *rng.normal(centre, spread, 200), 0.0, -0.0, 1e308, -1e308])
    np.testing.assert_array_equal(EdgeSearch(edges).edges_below(values), np.searchsorted(edges, values))
