import json

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn

from fedge.data.images.files import decode, images_in
from fedge.errors import BadInput, FedgeError
from fedge.job import parse_job
from fedge.tasks.vision.cache import CachedImages
from fedge.tasks.vision.inputs import erase, shift_and_flip
from fedge.tasks.vision.networks import backbone
from support.vision import BuiltInRun, unpack

COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}
SMALL = {"params": {"size": 8}, "train": {"batch_size": 8, "epochs": 4, "lr": 0.05}}


def paint(folder, *classes, count=8):
    random = np.random.default_rng(0)
    for name in classes:
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = COLOURS[name.lower()] + random.integers(-30, 30, (12, 10, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number}.png")
    return folder


def test_every_form_of_one_picture_decodes_alike(tmp_path):
    grey = np.full((32, 16), 255, np.uint8)
    grey[:16, :8] = 100
    image, turned, clear = Image.fromarray(grey), Image.Exif(), np.zeros((32, 16, 4), np.uint8)
    turned[0x0112], clear[:16, :8] = 6, (100, 100, 100, 255)
    image.save(tmp_path / "grey.pgm")
    image.convert("RGB").save(tmp_path / "UPPER.JPG", quality=100)
    image.convert("CMYK").save(tmp_path / "print.jpg", quality=100)
    image.convert("P").save(tmp_path / "palette.gif")
    image.save(tmp_path / "really-jpeg.png", "JPEG", quality=100)
    image.save(tmp_path / "no-extension", "PNG")
    image.rotate(90, expand=True).save(tmp_path / "turned.jpg", exif=turned, quality=100)
    Image.fromarray(clear).save(tmp_path / "transparent.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    for stray in ("Thumbs.db", "._UPPER.JPG", "notes.txt"):
        (tmp_path / stray).write_text("not an image")
    (tmp_path / "circle").symlink_to(tmp_path)
    paths = list(images_in(tmp_path))
    assert len(paths) == 9
    for path in paths:
        np.testing.assert_allclose(decode(path, (32, 16)), np.dstack([grey] * 3), atol=2, err_msg=path.name)


def test_the_cache_keeps_to_its_bound_and_changes_no_item(tmp_path):
    paths = list(images_in(paint(tmp_path, "red")))
    paths[1].write_bytes(paths[1].read_bytes()[:100])
    whole, bounded = (CachedImages(paths, range(8), (8, 8), room) for room in (2**20, 3 * 192 + 100))
    assert (len(whole.cache), len(bounded.cache), bounded.unreadable) == (7, 3, 1)
    assert bounded.labels.tolist() == [0, 2, 3, 4, 5, 6, 7]
    assert torch.equal(torch.stack([pixels for pixels, _ in bounded]), whole.cache)


def test_augmentation_gives_each_image_one_of_the_possible_crops():
    torch.manual_seed(0)
    image = torch.randint(1, 256, (5, 4, 3), dtype=torch.uint8)
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    crops = [padded[top : top + 5, left : left + 4] for top in range(3) for left in range(3)]
    made = shift_and_flip(image.expand(400, -1, -1, -1), pad=1, flip=True).numpy()
    assert {each.tobytes() for each in made} == {crop[:, ::way].tobytes() for crop in crops for way in (1, -1)}
    erased = (erase(torch.ones(400, 20, 20, 3), 0.5) == 0).float().mean((1, 2, 3))
    assert 160 < erased.count_nonzero() < 240 and erased.max() <= 0.6**2


@pytest.mark.parametrize(("name", "parameters"), [("resnet18", 11_689_512), ("resnet50", 25_557_032)])
def test_resnets_have_the_published_size(name, parameters):
    with torch.device("meta"):
        layers, width = backbone(name, (224, 224))
        model = nn.Sequential(*layers.values(), nn.Linear(width, 1000))
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters


def test_sites_with_different_classes_train_one_model_that_takes_raw_pixels(tmp_path):
    a, b = tmp_path / "a", paint(tmp_path / "b", "GREEN", "blue", "red")
    paint(a / "Train", "Red", "green"), paint(a / "val", "red", "blue", count=3)
    (b / "blue" / "cut.jpg").write_bytes(b"\xff\xd8")
    (b / "empty").mkdir()
    run = BuiltInRun(tmp_path, "images", [a, b], **SMALL).play()
    assert (run.site(a)["samples"], run.site(a)["test_samples"], run.site(b)["samples"]) == (16, 6, 24)
    assert run.site(b)["metrics"]["train_unreadable"] == 1 and run.metric("accuracy")[-1] == 1
    session = run.exported()
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    pixels = np.array(list(COLOURS.values()), np.uint8)[:, None, None].repeat(8, 1).repeat(8, 2)
    assert [classes[row.argmax()] for row in session.run(None, {"input": pixels})[0]] == list(COLOURS)


def test_holdout_splits_a_folder_whatever_the_cache_holds(tmp_path):
    site = paint(tmp_path / "a", "red", "blue", count=20)
    cached, uncached = (
        BuiltInRun(tmp_path, "images", [site], rounds=1, params={"size": 8, "holdout": 0.25, "cache_mib": room}).play()
        for room in (1, 0)
    )
    sizes = cached.site(site)
    assert sizes["samples"] + sizes["test_samples"] == 40 and 4 < sizes["test_samples"] < 16
    assert cached.metric("train_loss") == pytest.approx(uncached.metric("train_loss"))


def test_the_weights_line_alone_picks_the_network_and_leaves_the_head_new(tmp_path):
    stored = nn.Sequential(backbone("resnet18", (8, 8))[0]).state_dict() | {"fc.bias": torch.zeros(1000)}
    safetensors.torch.save_file(stored, path := tmp_path / "resnet18.a1.safetensors")
    site = paint(tmp_path / "a", "red", "blue")
    run = BuiltInRun(tmp_path, "images", [site], model={"weights": str(path)}, params={"size": 8}).play(0)
    assert run.weights()["head.weight"].shape == (2, 512)
    np.testing.assert_array_equal(run.weights()["layer4.0.downsample.0.weight"], stored["layer4.0.downsample.0.weight"])


@pytest.mark.parametrize(
    ("classes", "below", "words"),
    [(["red"], "", "only one class"), (["red"], "red", "no images in class folders"), (["red"], "red/0.png", "folder")],
)
def test_a_wrong_layout_is_explained(tmp_path, classes, below, words):
    with pytest.raises(FedgeError, match=words):
        BuiltInRun(tmp_path, "images", [paint(tmp_path / "a", *classes) / below]).play()


def test_a_site_with_no_readable_image_says_so(tmp_path):
    for path in images_in(paint(tmp_path / "a", "red", "blue", count=2)):
        path.write_bytes(b"")
    with pytest.raises(FedgeError, match="none of its 4 images"):
        BuiltInRun(tmp_path, "images", [tmp_path / "a"]).play()


@pytest.mark.parametrize(("line", "words"), [("sise = 8", "did you mean 'size'"), ("size = [4, 8]", "size.0")])
def test_params_are_checked_at_submit(line, words):
    with pytest.raises(BadInput, match=words):
        parse_job(f'name = "j"\ntask = "images"\ndataset = "d"\nrounds = 1\n[params]\n{line}'.encode())


@pytest.mark.slow
def test_real_agents_learn_the_orl_faces(fleet, tmp_path):
    for path in unpack("orl-faces/orl_faces.tar.gz", tmp_path / "orl").rglob("*.pgm"):
        shot = int(path.stem)
        folder = fleet.data("ab"[shot % 2]) / ("test" if shot > 8 else "train") / path.parent.name
        folder.mkdir(parents=True, exist_ok=True)
        path.rename(folder / path.name)
    for name in "ab":
        fleet.enrol(name, {"data": fleet.data(name)})
        fleet.start(name)
    fleet.wait_until_online("a", "b")
    train = {"epochs": 3, "optimizer": "adam"}
    job = fleet.submit(task="images", rounds=10, params={"flip": True, "pad": 2}, train=train)
    assert fleet.finish(job, seconds=240)["rounds"][-1]["metrics"]["accuracy"] > 0.85
