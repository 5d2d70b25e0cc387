"""The work items of attention, against a direct enumeration of what each query attends to."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lowbit.backends.cuda.attention_plan import ITEM_SIZE, AttentionTiling, Runs


@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(0, 9000)), min_size=1, max_size=5),
    st.integers(1, 20),
    st.integers(1, 200),
    st.none() | st.integers(1, 300),
)
def test_plan_covers_each_visible_token_once_within_capacity(sequences, group, parallel_items, window):
    tiling = AttentionTiling(group, 16, 32, 4, 3, parallel_items, 64, window)
    row_counts, first_positions = np.array(sequences).T
    first_rows = row_counts.cumsum() - row_counts
    runs = Runs(first_rows, row_counts, first_positions + row_counts, np.arange(len(sequences)))
    items, merges = (array.reshape(-1, ITEM_SIZE)[1:] for array in tiling.plan(runs))
    assert len(items) <= tiling.get_max_items(row_counts.sum(), len(sequences))
    assert len(merges) <= parallel_items
    assert items[:, 3].max() < tiling.max_partials
    for index, (row_count, first_position) in enumerate(sequences):
        for query in range(0, row_count * group, 5):
            tile = items[(items[:, 7] == index) & (items[:, 1] == query // 16 * 16)]
            begins, ends = np.sort(tile[:, 5]), np.sort(tile[:, 6])
            position = first_position + query // group
            assert np.array_equal(begins[1:], ends[:-1])
            assert (begins < ends).all()
            assert begins[0] <= max(position - (window or 10**6) + 1, 0)
            assert position < ends[-1] <= first_position + row_count
            assert begins[0] > first_position - (window or 10**6)  # earlier blocks may have been freed
            merge = merges[(merges[:, 7] == index) & (merges[:, 1] == tile[0, 1])]
            assert sorted(tile[:, 3]) == (list(range(merge[0, 3], merge[0, 3] + merge[0, 4])) if len(merge) else [-1])
