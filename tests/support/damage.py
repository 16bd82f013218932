from hypothesis import strategies as st


@st.composite
def damaged(draw, data):
    """`data` with a few bytes changed, added or dropped, or its end cut off."""
    result = bytearray(data)
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(result)))
        patch = draw(st.binary(max_size=4) | st.sampled_from([b"-", b"1e999", b"[]", b"{}", b"null", b"\xff" * 4]))
        result[start : start + draw(st.sampled_from([len(patch), 0, 1, 10**6]))] = patch
    return bytes(result)
