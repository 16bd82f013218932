"""Tokens, bundles and tensor payloads: round trips, and any damage gives an error of ours."""

import io
import zipfile
from contextlib import suppress

import numpy as np
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

from fedge import bundle
from fedge.blob import Blob
from fedge.errors import BadInput
from fedge.link.token import PREFIX, decode_token, encode_token
from fedge.tensors.layout import DTYPES, BadPayload, Layout, TensorSpec, as_state_dict
from fedge.tensors.model import Model
from fedge_coordinator.trust.authority import Authority
from support.damage import damaged

ROOT = Authority.create().root
TOKEN = encode_token(["a.example:7443", "[::1]:7443"], ROOT, b"secret")
thorough = settings(max_examples=500)


def zipped(files, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def payload(layout):
    return layout.header + bytes(layout.size - len(layout.header))


def test_a_token_survives_quotes_and_line_breaks():
    wrapped = "\r\n".join(TOKEN[start : start + 72] for start in range(0, len(TOKEN), 72))
    assert decode_token(f' "{wrapped}"\n') == (["a.example:7443", "[::1]:7443"], ROOT, b"secret")


@thorough
@given(damaged(TOKEN.encode()).map(lambda data: data.decode("latin-1")) | st.text().map(PREFIX.__add__))
def test_a_damaged_token_is_refused_or_unharmed(text):
    with suppress(BadInput):
        assert decode_token(text) == decode_token(TOKEN)


def test_only_code_and_included_files_travel(tmp_path):
    names = "job.toml task.py lib/net.py vocab.txt data/x.csv .env .git/hook.py env/pyvenv.cfg env/lib/six.py"
    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    packed, left = bundle.pack(tmp_path, ["*.txt"])
    assert bundle.read(packed) == {name: name.encode() for name in ("job.toml", "lib/net.py", "task.py", "vocab.txt")}
    assert left == ["data/x.csv"]
    (tmp_path / "task.py").touch()
    assert bundle.pack(tmp_path, ["*.txt"])[0] == packed
    with pytest.raises(BadInput, match=r"'\.env' matches no file"):
        bundle.pack(tmp_path, [".env"])
    (tmp_path / "data" / "x.csv").write_bytes(bytes(bundle.MAX_BYTES))
    with pytest.raises(BadInput, match=r"data/x\.csv is 32\.0 MiB"):
        bundle.pack(tmp_path, ["data"])
    (tmp_path / "link.py").symlink_to("/etc/passwd")
    with pytest.raises(BadInput, match=r"link\.py is not a plain file inside"):
        bundle.pack(tmp_path)


@pytest.mark.parametrize("name", ["../x.py", "/x.py", "a/../../x.py", "a//x.py", "job.toml/x", "a/", "x" * 300])
def test_unpacking_cannot_escape(tmp_path, name):
    with pytest.raises(BadInput):
        bundle.unpack(Blob.of(zipped({"job.toml": "", name: ""})), tmp_path / "job")
    assert not list(tmp_path.iterdir())


def test_a_compressed_bundle_is_refused_before_it_is_expanded():
    with pytest.raises(BadInput, match="uncompressed"):
        bundle.read(Blob.of(zipped({"job.toml": bytes(10**6)}, zipfile.ZIP_DEFLATED)))


@thorough
@given(damaged(zipped({"job.toml": "x", "a/task.py": "y"})))
def test_a_damaged_bundle_is_refused_or_safe(data):
    with suppress(BadInput):
        assert not any(name.startswith("/") or ".." in name.split("/") for name in bundle.read(Blob.of(data)))


specs = st.builds(
    TensorSpec,
    st.text(min_size=1, max_size=5),
    st.sampled_from(list(DTYPES)),
    st.lists(st.integers(0, 3), max_size=3).map(tuple),
    st.booleans(),
)


@given(st.lists(specs, max_size=6, unique_by=lambda spec: spec.name))
def test_any_layout_round_trips_and_is_valid_safetensors(tensors):
    layout = Layout(tensors)
    blob = Blob.of(payload(layout))
    assert Layout.read(blob).tensors == layout.tensors
    assert sum(piece.count * piece.dtype.itemsize for piece in layout.slices) == layout.size - len(layout.header)
    for data in (blob.read(), b"".join(as_state_dict(blob, {}))):
        found = {name: (entry["dtype"], tuple(entry["shape"])) for name, entry in safetensors.deserialize(data)}
        assert found == {spec.name: (spec.dtype, spec.shape) for spec in tensors}


LAYOUT = Layout([TensorSpec("w", "F32", (2, 2)), TensorSpec("n", "I64", (), True)], {"head": "w"})


@thorough
@given(damaged(payload(LAYOUT)))
def test_a_damaged_payload_is_refused_or_sound(data):
    with suppress(BadPayload):
        assert np.isfinite(Model.of(Blob.of(payload(LAYOUT))).distance_to(Blob.of(data)))
        assert data.startswith(LAYOUT.header) and len(data) == LAYOUT.size
