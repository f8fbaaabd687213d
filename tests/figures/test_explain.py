import shutil
import xml.etree.ElementTree as ET

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from support.folders import save
from support.tiny import EXAMPLE_DATA, vcc
from support.untrained import bag_run, linear_predictor

import vcc_jax
from vcc_jax.charts import style
from vcc_jax.configuration.schema import DataConfig
from vcc_jax.figures import bags, maps
from vcc_jax.figures.explanations import Choices, Explainer
from vcc_jax.figures.subjects import DataFolder, read_subject
from vcc_jax.tasks.single_label import SingleLabel

IMAGE = EXAMPLE_DATA / "images" / "case0002.png"
GAZE = EXAMPLE_DATA / "fixations.csv"
RED_IS_ILL = [[0, 50], [0, 0], [0, 0]]


@pytest.fixture(autouse=True)
def small_pictures(monkeypatch):
    monkeypatch.setattr(style, "DPI", 50)


def texts(svg):
    return [node.text for node in ET.parse(svg).findall(".//{*}text")]


def subject_of(path):
    return read_subject(
        path, DataConfig(), data=DataFolder(EXAMPLE_DATA, DataConfig(), SingleLabel(("normal", "nodule")))
    )


def test_vcc_net_gives_every_figure_of_its_paper(tiny_run, tmp_path, capsys):
    code, out, err = vcc(capsys, "explain", tiny_run, IMAGE, "--out", tmp_path, "--data", EXAMPLE_DATA)
    assert code == 0, err
    names = ("occlusion", "grad_cam", "attention", "neighbours", "distances")
    assert out.split() == [
        str(tmp_path / f"case0002_{name}.{end}") for name in names for end in ("png", "svg")
    ]
    assert all(np.asarray(Image.open(path)).std() > 20 for path in tmp_path.glob("*.png"))
    assert {"label: nodule", "8 x 8 cells"} <= set(texts(tmp_path / "case0002_grad_cam.svg"))
    assert {"Synthetic gaze", "Generated attention"} <= set(texts(tmp_path / "case0002_attention.svg"))
    for name in names[3:]:
        titles = {f"{kind} distance" for kind in ("Feature", "Attention", "Fused")}
        assert titles <= set(texts(tmp_path / f"case0002_{name}.svg"))


def test_the_chosen_node_has_the_neighbours_that_the_model_used(tiny_run):
    predictor, subject = vcc_jax.load(tiny_run), subject_of(IMAGE)
    height, width = subject.size
    explainer = Explainer(predictor, "")
    one = explainer(subject, Choices("normal", (0.7 * width, 0.35 * height), 0, ("grad_cam",)))
    assert (one.node.grid, one.node.node) == ((8, 8), 3 * 8 + 5)  # The cells look at 0.5, 4.5, ... of 32 px.
    fused = one.node.by_distance["fused"]
    assert np.diff(fused.distances.ravel()[fused.neighbours]).min() > -1e-6
    expected = predictor.predict([IMAGE] * 6)[0].probabilities["normal"]
    assert (one.probability, one.used_gaze) == (pytest.approx(expected, abs=1e-5), False)
    for choices, message in [(Choices(block=2), "blocks 0 to 1"), (Choices(node=(width, 0)), "is outside")]:
        with pytest.raises(vcc_jax.UserError, match=message):
            explainer(subject, choices)


# A pixel of the canvas is 4 of the image.
@pytest.mark.parametrize(("name", "tolerance"), [("occlusion", 4), ("grad_cam", 1)])
def test_map_and_outline_lie_on_the_lesion_of_a_padded_image(name, tolerance, tmp_path):
    image, mask = np.zeros((64, 128, 3), np.uint8), np.zeros((64, 128), np.uint8)
    image[16:32, 96:112, 0] = mask[16:32, 96:112] = 255
    subject = read_subject(save(tmp_path / "a.png", image), DataConfig(), mask=save(tmp_path / "m.png", mask))
    found = Explainer(linear_predictor(tmp_path / "run", RED_IS_ILL), "")(subject, Choices())
    panel = maps.map_figure([[found]], name).axes[1]
    heat = panel.images[1]
    assert list(heat.get_extent()) == [0, 128, 64, 0] == [*panel.get_xlim(), *panel.get_ylim()]
    weight = heat.get_array()[..., 3] - heat.get_array()[..., 3].min()
    centre = [np.average(places + 0.5, weights=weight) for places in np.indices(weight.shape)]
    assert np.divide(centre, weight.shape) * (64, 128) == pytest.approx((24, 104), abs=tolerance)
    assert panel.collections[0].get_paths()[0].get_extents().extents == pytest.approx((96, 16, 112, 32))


def test_runs_and_images_make_grids_and_names_stay_text(tmp_path):
    classes = ("<b>no</b>", r"$\oops$ & =1")
    runs = [linear_predictor(tmp_path / name, RED_IS_ILL, classes) for name in ("a", "$b$")]
    for number in range(7):
        save(tmp_path / "images" / f"<i>{number}.png", np.full((8, 8), 200, np.uint8))
    files = vcc_jax.explain(runs, tmp_path / "images", out=tmp_path / "out", maps="grad_cam")
    assert [path.name for path in files[1::2]] == ["grid1_grad_cam.svg", "grid2_grad_cam.svg"]
    first, second = texts(files[1]), texts(files[3])
    assert first.count(f"p({classes[1]}) = 1.00") == 12
    assert first.count("linear (a)") == first.count("linear ($b$)") == 1
    assert "<i>5" in first and "<i>6" in second


def test_a_bag_shows_its_windows_and_every_heads_weights(tmp_path, capsys):
    runs = [bag_run(tmp_path / "a"), bag_run(tmp_path / "b", seed=1)]
    code, out, err = vcc(capsys, "explain", *runs, IMAGE, "--gaze", GAZE, "--out", tmp_path)
    assert code == 0, err
    assert [line.rpartition("/")[2] for line in out.split()[1::2]] == [
        "case0002_occlusion.svg",
        "case0002_bag.svg",
        "case0002_patch_weights.svg",
    ]
    predictor = vcc_jax.load(runs[1])
    outputs = predictor.predict(IMAGE, GAZE)[0].outputs
    table = texts(tmp_path / "case0002_patch_weights.svg")
    assert {f"dcamil_dr ({run}): {head}" for run in "ab" for head in ("h1", "h2")} <= set(table)
    assert table[-10:] == [f"{weight:.2f}" for weight in outputs["patch_weights"]["h2"]]

    subject = subject_of(IMAGE)
    drawn = bags.bag_figure([[Explainer(predictor, "")(subject, Choices(maps=()))]]).axes[0].patches
    boxes = [(box.get_y(), box.get_x(), box.get_width()) for box in drawn]
    np.testing.assert_allclose(boxes, outputs["windows"] * subject.size[0] / 32)

    code, _, err = vcc(capsys, "explain", runs[0], IMAGE, "--out", tmp_path)
    assert code == 2 and "needs gaze" in err


def test_refusals(tmp_path):
    run = linear_predictor(tmp_path / "run", RED_IS_ILL)
    image = save(tmp_path / "a.png", np.full((8, 8), 9, np.uint8))
    mask = save(tmp_path / "a_grad_cam.png", np.eye(8, dtype=np.uint8))
    before = mask.read_bytes()
    for images, options, message in [
        (image, {"mask": mask}, "would overwrite"),
        ([image, image], {"mask": mask}, "fits one image"),
        (image, {"data": EXAMPLE_DATA}, "not among the images"),
        (image, {"target": "nodul"}, "Did you mean 'nodule'"),
        (image, {"maps": "gradcam"}, "Did you mean 'grad_cam'"),
        ([image] * 301, {}, "limit"),
        ([], {}, "at least one image"),
    ]:
        with pytest.raises(vcc_jax.UserError, match=message):
            vcc_jax.explain(run, images, out=tmp_path, **options)
    assert mask.read_bytes() == before


def test_only_a_readers_gaze_is_called_so(tmp_path):
    real = shutil.copytree(EXAMPLE_DATA, tmp_path / "data", ignore=shutil.ignore_patterns("SYNTHETIC.md"))
    for data, simulate, title in [
        (real, False, "Reader's gaze"),
        (real, True, "Simulated gaze"),
        (EXAMPLE_DATA, False, "Synthetic gaze"),
    ]:
        settings = DataConfig(simulate_gaze=simulate)
        folder = DataFolder(data, settings, SingleLabel(("normal", "nodule")))
        subject = read_subject(data / "images" / IMAGE.name, settings, data=folder)
        assert maps.reader_panel(subject).title == title


def test_a_png_with_letters_that_no_font_has_says_so(caplog):
    with style.styled():
        figure = Figure((1, 1))
        figure.text(0, 0, "\U00013000")  # A hieroglyph.
        style.to_svg(figure)
        assert not caplog.text
        style.to_png(figure, 20)
    assert "no font" in caplog.text
