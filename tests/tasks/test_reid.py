import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import fedge
from fedge.data.images.files import decode
from fedge.data.images.shots import parse_name
from fedge.errors import BadInput, FedgeError
from fedge.job import parse_job
from fedge.tasks.reid.network import Embedder, build
from fedge.tasks.reid.params import Params
from fedge_admin.samples.reid import write_sample
from support.in_process import Line, Run
from support.vision import BuiltInRun

SMALL = {"model": "cnn", "size": [16, 8], "pad": 1, "embedding": 16}


@pytest.fixture
def sites(tmp_path):
    """With 3 and 5 identities to train on, and as many others to be scored on."""
    for name, people in (("a", 6), ("b", 10)):
        write_sample(tmp_path / name, people, seed=people)
    return [tmp_path / "a", tmp_path / "b"]


def reid(sites, params=None, **settings):
    return BuiltInRun(sites[0].parent, "reid", sites, params=SMALL | (params or {}), **settings)


def pixels_in(folder):
    return np.stack([decode(path, (16, 8)) for path in sorted(folder.iterdir())])


def kept_updates(updates):
    """A `tamper` that only watches."""
    return lambda reply, start: updates.append(reply) or reply.payload


@pytest.mark.parametrize(
    ("name", "pattern", "expected"),
    [
        ("0002_c1s1_000451_03.jpg", None, ("2", "1")),
        ("0005_C12_f0046985.JPG", None, ("5", "12")),
        ("-1_c3s2_000001_00.jpg", None, ("-1", "3")),
        ("17/cam_15_00017_00003.png", None, ("17", "15")),
        ("Ann/walk/3.jpg", None, ("ann", None)),
        ("photo.jpg", None, (None, None)),
        ("009/02_4.png", r"(?P<camera>\d+)_", ("9", "2")),
        ("009/front.png", r"(?P<camera>\d+)_", (None, None)),
        ("door/p31.jpg", r"(?P<camera>\w+)/p(?P<id>\d+)", ("31", "door")),
    ],
)
def test_names(name, pattern, expected):
    assert parse_name(Path(name), pattern) == expected


def test_each_classifier_has_its_site_s_size_stays_there_and_survives_restarts(sites):
    updates = []
    whole, cut = reid(sites, model={"private": []}, tamper=kept_updates(updates)).play(), reid(sites).play(1).play()
    heads = [whole.kept(str(site))["classifier.weight"] for site in sites]
    assert [head.shape for head in heads] == [(3, 16), (5, 16)]
    sent = b"".join(update.payload.read() for update in updates)
    assert b"bottleneck" in sent and b"classifier" not in sent
    assert not any(row.tobytes() in sent for head in heads for row in head)
    np.testing.assert_equal(*([run.kept(str(site)) for site in sites] for run in (whole, cut)))
    assert whole.contents() == cut.contents()


def test_the_optimiser_is_fedreid_s_and_decays_after_forty_epochs(sites):
    steps = []
    keys = ("lr", "momentum", "weight_decay", "nesterov")
    with register_optimizer_step_post_hook(
        lambda optimizer, *_: steps.append([[group[key] for key in keys] for group in optimizer.param_groups])
    ):
        reid(sites[:1], train={"epochs": 20}).play()
    assert len(steps) == 60
    assert steps[0] == steps[39] == [[0.05, 0.9, 5e-4, True], [pytest.approx(0.005), 0.9, 5e-4, True]]
    assert [group[0] for group in steps[40]] == pytest.approx([0.005, 0.0005])


def test_the_export_gives_the_reported_scores_pooled_over_all_queries(sites):
    a, b = sites
    for path in (b / "gallery").glob("0001_*"):
        path.rename(path.with_name(path.name.replace("0001", "-1")))
    shutil.move(a / "train", a / "Bounding_Box_Train")
    (a / "query" / "0003_c1s1_9.jpg").write_text("cut")
    run = reid(sites, rounds=1).play()
    assert run.site(a)["metrics"]["unreadable"] == 1
    (a / "query" / "0003_c1s1_9.jpg").unlink()
    session, found = run.exported(), []
    for site in sites:
        columns = []
        for camera, part in enumerate(("query", "gallery")):
            ids = [int(path.name.split("_")[0]) for path in sorted((site / part).iterdir())]
            columns += [session.run(None, {"input": pixels_in(site / part)})[0], ids, [camera] * len(ids)]
        found.append(fedge.reid.scores(*columns))
        assert np.linalg.norm(columns[0], axis=1) == pytest.approx(1, abs=1e-5)
        assert {name: run.site(site)["metrics"][name] for name in found[-1]} == pytest.approx(found[-1])
    mirrored = session.run(None, {"input": pixels_in(b / "gallery")[:, :, ::-1].copy()})[0]
    np.testing.assert_allclose(mirrored, columns[3], atol=1e-5)
    # Four of b's twenty queries lost their matches.
    assert run.metric("mAP") == [pytest.approx((12 * found[0]["mAP"] + 16 * found[1]["mAP"]) / 28)]


def test_cosine_weights_follow_how_far_each_site_s_outputs_moved(sites):
    updates = []
    run = reid(sites, rounds=2, method={"name": "fedreid"}, tamper=kept_updates(updates)).play()
    distances = [update.metrics["cosine_distance"] for update in updates[2:]]
    values = [safetensors.numpy.load(update.payload.read())["bottleneck.0.weight"] for update in updates[2:]]
    assert min(distances) > 0 and distances[0] != distances[1]
    np.testing.assert_allclose(run.weights()["bottleneck.0.weight"], np.average(values, 0, distances), atol=1e-6)


def test_cosine_weights_need_the_distance(tmp_path):
    with pytest.raises(FedgeError, match="to return cosine_distance"):
        Run(tmp_path, Line, {"a": (np.ones((2, 1)), np.ones(2))}, method={"name": "fedreid"}).play()


def test_distillation_moves_the_average_towards_the_sites_mean_embedding(sites, tmp_path):
    write_sample(tmp_path / "more", 8, seed=1)
    public = torch.tensor(pixels_in(Path(shutil.move(tmp_path / "more" / "train", tmp_path / "public"))))

    def embeddings(blob):
        model = build(Params(**SMALL), 2)
        tensors = {name: torch.tensor(array) for name, array in safetensors.numpy.load(blob.read()).items()}
        model.load_state_dict(tensors, strict=False)
        return Embedder(model, flip=False).eval()(public).detach()

    updates, method = [], {"name": "fedreid", "distill": "public", "distill_epochs": 10}
    plain = reid(sites, rounds=1, train={"epochs": 5}, method={"name": "fedreid"}).play()
    taught = reid(sites, rounds=1, train={"epochs": 5}, method=method, tamper=kept_updates(updates)).play()
    target = sum(embeddings(update.payload) for update in updates) / 2
    before, after = ((embeddings(run.blobs()["model"]) - target).square().sum(1).mean() for run in (plain, taught))
    assert after < taught.metric("distill_loss")[0] < before


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda site: shutil.rmtree(site / "gallery"), "no gallery folder; name it gallery or bounding_box_test"),
        (lambda site: [p.rename(p.with_name("x" + p.name)) for p in list(site.glob("train/*"))], r"\[params\] pattern"),
        (lambda site: [shutil.rmtree(site / "gallery"), shutil.copytree(site / "query", site / "gallery")], "camera"),
    ],
)
def test_a_wrong_layout_is_explained_without_a_name_from_it(sites, damage, words):
    damage(sites[0])
    run = reid(sites[:1], rounds=1)
    with pytest.raises(FedgeError, match=words):
        run.play()
    assert "x0" not in str(run.errors[0])


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("[params]\npattern = '('", "not a regular expression"),
        ("[params]\npattern = '(.*)'", "name its groups"),
        ("[train]\nbatch_size = 1", "batch_size of 2"),
        ("[model]\nprivate = 3", "model.private"),
    ],
)
def test_settings_are_checked_at_submit(lines, words):
    with pytest.raises(BadInput, match=words):
        parse_job(f'name = "j"\ntask = "reid"\ndataset = "d"\nrounds = 1\n{lines}'.encode())


def test_the_job_s_own_settings_outrank_the_defaults():
    lines = "[train]\noptimizer = 'adam'\nschedule = 'cosine'\n[model]\nweights = 'hf:timm/resnet18.a1_in1k'"
    job = parse_job(f'name = "j"\ntask = "reid"\ndataset = "d"\nrounds = 1\n{lines}'.encode())
    assert (job.train.lr, job.train.momentum, job.train.decay, job.params) == (None, 0, None, {"model": "resnet18"})
    assert json.loads(job.model_dump_json())["model"]["private"] == ["classifier"]
