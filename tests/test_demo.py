import runpy
import sys
from pathlib import Path

import pytest
import skimage.data
from PIL import Image

DEMO = str(Path(__file__).parent.parent / "examples" / "demo.py")


def demo(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["demo.py", *map(str, arguments)])
    runpy.run_path(DEMO, run_name="__main__")


@pytest.mark.parametrize("content", [None, b"not an image"])
def test_unreadable_image_gets_one_line(content, tmp_path, monkeypatch):
    path = tmp_path / "photo.jpg"
    if content:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=r"^cannot read .*photo\.jpg: .+$"):
        demo(monkeypatch, path)


def test_real_swin_labels_photographs_as_users_save_them(tmp_path, monkeypatch, capsys):
    Image.fromarray(skimage.data.chelsea()).convert("L").save(tmp_path / "cat.JPG")
    Image.fromarray(skimage.data.coffee()).convert("RGBA").save(tmp_path / "my coffee.png")
    demo(monkeypatch, "--model", "microsoft/swin-tiny-patch4-window7-224", *sorted(tmp_path.iterdir()))
    output = capsys.readouterr().out
    cat, coffee = (line.partition(": ")[2] for line in output.splitlines() if line.startswith(str(tmp_path)))
    assert "cat" in cat and "espresso" in coffee
    assert output.count("as eager") == 2 and "window_self_attention x4" in output
