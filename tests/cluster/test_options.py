"""--database, --blobs and --cluster are read without reaching either service, and never echo a password."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedge.errors import BadInput
from fedge_coordinator.cluster import credentials

DATABASE, BLOBS = "postgresql://me:hunter2@db/fedge", "s3://KEY:hunter2@bucket/a/b"


@pytest.fixture(autouse=True, scope="module")
def no_keys_in_the_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "PG"))]:
            patch.delenv(name)
        yield


@pytest.mark.parametrize(
    ("database", "blobs", "words"),
    [
        (DATABASE, None, "give both"),
        ("mysql://me:hunter2@db/fedge", BLOBS, "give postgresql://"),
        ("postgresql://me:a@hunter2@db/fedge", BLOBS, "percent-encode"),
        ("postgresql://me:hunter2/a@db/fedge", BLOBS, "percent-encode"),
        ("host=db password=hunter2", BLOBS, "a file that holds one"),
        (DATABASE, "s3://bucket", "AWS_ACCESS_KEY_ID"),
        (DATABASE, "s3://KEY:hunter2@Bucket", "--blobs takes"),
        (DATABASE, "s3://KEY:hunter2@bucket/../x", "--blobs takes"),
        (DATABASE, BLOBS + "?secret=hunter2", "endpoint, region, proxy"),
        (DATABASE, BLOBS + "?proxy=me:hunter2%40proxy", "http://HOST:PORT"),
        (DATABASE, BLOBS + "?endpoint=minio:9000", "https://HOST:PORT"),
    ],
)
def test_bad_options_are_named(tmp_path, database, blobs, words):
    with pytest.raises(BadInput, match=words) as caught:
        credentials.from_options(tmp_path, database, blobs, None)
    assert "hunter2" not in str(caught.value)


def test_files_as_an_editor_leaves_them_are_read_and_cause_no_warning(tmp_path, capsys):
    (tmp_path / "database").write_bytes(f"\ufeff{DATABASE}\r\n".encode())
    (tmp_path / "blobs").write_text("s3://KEY:a/b%2Bc@bucket/a/b/?region=eu-north-1&endpoint=https://s3:9000\n\n")
    cluster = credentials.from_options(tmp_path, str(tmp_path / "database"), str(tmp_path / "blobs"), None)
    assert (cluster.database, cluster.blobs, cluster.secret_access_key) == (DATABASE, "s3://bucket/a/b", "a/b+c")
    assert (cluster.region, cluster.endpoint, capsys.readouterr().err) == ("eu-north-1", "https://s3:9000", "")
    cluster.save(tmp_path)
    assert credentials.from_options(tmp_path, None, None, str(tmp_path / "cluster.toml")) == cluster
    assert credentials.from_options(tmp_path, DATABASE, BLOBS, None).key == cluster.key
    assert "command line" in capsys.readouterr().err and "hunter2" not in repr(cluster)


@given(st.data())
def test_however_a_url_is_mangled_its_password_is_not_shown(tmp_path_factory, data):
    urls, which = [DATABASE, BLOBS], data.draw(st.integers(0, 1))
    start = data.draw(st.integers(0, len(urls[which])))
    urls[which] = urls[which][:start] + data.draw(st.text("@/:?&=% \0", max_size=3)) + urls[which][start + 1 :]
    try:
        shown = repr(credentials.from_options(tmp_path_factory.getbasetemp(), *urls, None))
    except BadInput as error:
        shown = str(error)
    assert "hunter2" not in shown
