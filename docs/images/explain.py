"""Draws explain.png from the folders of `vcc demo` and `vcc demo --task fundus`.

Usage: python docs/images/explain.py XRAY_DEMO FUNDUS_DEMO
"""

import io
import sys
from pathlib import Path

from PIL import Image

import vcc_jax
from vcc_jax.charts.style import styled, to_png
from vcc_jax.figures.bags import bag_panels
from vcc_jax.figures.explanations import Choices, Explainer, Explanation
from vcc_jax.figures.maps import image_panel, map_panel, node_panel, reader_panel
from vcc_jax.figures.panels import Row, grid
from vcc_jax.figures.subjects import DataFolder, read_subject


def first_positive_test_case(demo: Path) -> Explanation:
    predictor = vcc_jax.load(demo / "run")
    settings, positive = predictor.settings.data, predictor.run.record.positive
    data = DataFolder(demo / "data", settings, predictor.task)
    case = next(case for case in data.catalogue.cases if (case.split, case.label) == ("test", positive))
    subject = read_subject(case.image, settings, data=data)
    return Explainer(predictor, "")(subject, Choices(maps=("occlusion",)))


xray, fundus = (first_positive_test_case(Path(demo)) for demo in sys.argv[1:])
models = {
    "VCC-Net": [
        map_panel(xray, "attention"),
        map_panel(xray, "occlusion"),
        node_panel(xray, "fused", distances=False),
    ],
    "DCAMIL": bag_panels(fundus),
}
rows = [
    Row(f"{name}, synthetic data", [image_panel(panels[0].subject), reader_panel(panels[0].subject), *panels])
    for name, panels in models.items()
]
with styled():
    picture = Image.open(io.BytesIO(to_png(grid(rows), 150))).convert("RGB")
picture.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=3).save(
    Path(__file__).with_suffix(".png"), optimize=True
)
