import json
import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from a2ad import File
from a2ad.cli.downloads import Downloads
from a2ad.cli.terminal import safe, safe_json, safe_line

hostile = st.text(st.sampled_from("\x1b\x07\x08\x9b\x7f\r\n\0\u202e./\\-[]é~ ") | st.characters())


def controls(text):
    return {c for c in text if unicodedata.category(c) == "Cc" or c == "\u202e"}


@given(hostile)
def test_no_text_can_control_the_terminal(text):
    assert controls(safe(text).replace("\r\n", "")) <= {"\n", "\t"}
    assert controls(safe_line(text)) == set()
    assert controls(safe_json(text)) == set()
    assert json.loads(safe_json(text)) == text


def test_ordinary_text_is_left_alone():
    text = "Café\t[bold]👩‍👩‍👧 שלום\r\nC:\\x\n"
    assert safe(text) == text


@given(st.lists(hostile | st.sampled_from(["../up", "/abs", "..", "é" * 300]), max_size=6))
def test_no_name_escapes_the_folder_or_replaces_a_file(tmp_path_factory, names):
    folder = tmp_path_factory.mktemp("out") / "files"
    saved = [Downloads(folder).save(File(b"%d" % n, name)) for n, name in enumerate(names * 2)]
    assert [path.read_bytes() for path in saved] == [b"%d" % n for n in range(len(saved))]
    assert all(path.parent == folder and path.name[0] not in ".-" for path in saved)


def test_a_link_is_not_written_through(tmp_path):
    (tmp_path / "a.txt").symlink_to(tmp_path / "elsewhere")
    assert Downloads(tmp_path).save(File(b"x", "a.txt")).name == "a-2.txt"
    assert not (tmp_path / "elsewhere").exists()
