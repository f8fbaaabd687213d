"""Small made-up tracker exports, each of the same look at one image."""

import numpy as np

from vcc_jax import convert_gaze

SPOTS = [(600, 300), (1300, 700), (900, 200)]  # Screen pixels, 0.4 s each.


def samples(rate, noise=2.0, spots=SPOTS):
    """Seconds, x and y of a reader who looks at each spot in turn."""
    places = np.repeat(np.array(spots, float), round(0.4 * rate), axis=0)
    places += np.random.default_rng(0).normal(0, noise, places.shape)
    return np.arange(len(places)) / rate, *places.round(1).T


def table(header, rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in [header, *rows])


def convert_text(folder, text, name="export.csv", **options):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(text, encoding="utf-8")
    return convert_gaze(folder / name, **options)


def values(result):
    return np.array([(row.x, row.y, row.duration) for row in result.fixations])


def tobii(time_name="Recording timestamp", ticks=1000, pixels="", rate=100):
    header = [time_name, "Sensor", "Participant name", "Event", "Presented Media name"]
    header += [f"Presented Media {part}" for part in ("position X", "position Y", "width", "height")]
    header += ["Eye movement type", "Eye movement type index", "Gaze event duration"]
    header += [f"{kind} point {axis}{pixels}" for kind in ("Fixation", "Gaze") for axis in "XY"]
    rows = []
    for row, (time, x, y) in enumerate(zip(*samples(rate), strict=True)):
        number = row // round(0.4 * rate)
        shown = ["a.png", 400, 0, 1000, 1000, "Fixation", number + 1, 400, *SPOTS[number]]
        rows.append([round(time * ticks), "Eye Tracker", "Ann", "", *shown, x, y])
    rows.insert(3, [rows[2][0], "", "Ann", "KeyboardEvent", *rows[2][4:-2], "", ""])
    return table(header, rows, "\t")


GAZEPOINT = table(
    [
        "MEDIA_ID",
        "MEDIA_NAME",
        "TIME(2025/01/01 10:00:00.000)",
        "FPOGX",
        "FPOGY",
        "FPOGS",
        "FPOGD",
        "FPOGID",
        "FPOGV",
        "",
    ],
    [
        [0, "a.png", 0.1, 0.24, 0.5, 0.0, 0.1, 1, 1, ""],
        [0, "a.png", 0.2, 0.25, 0.5, 0.0, 0.2, 1, 1, ""],
        [0, "a.png", 0.3, 0.9, 0.9, 0.0, 0.2, 1, 0, ""],
        [1, "b.png", 0.3, 0.5, 0.75, 0.0, 0.3, 1, 1, ""],
    ],
)

EYELINK = """** CONVERTED FROM s1.edf
MSG 900 DISPLAY_COORDS 0 0 1919 1079
MSG 1000 TRIALID 1
START 1010 LEFT RIGHT SAMPLES EVENTS
MSG 1190 -10 !V IMGLOAD CENTER ..\\my images\\a.png 900 500 1000 1000
EFIX L 1100 1499 400 600.0 300.0 800
EFIX R 1100 1399 300 610.0 310.0 800
EFIX L 1500 1899 400 100.0 700.0 800
MSG 2100 !V CLEAR 128 128 128
EFIX L 2000 2399 400 900.0 200.0 800
END 2500 SAMPLES EVENTS
MSG 2510 TRIAL_RESULT 0
MSG 3000 TRIALID 2
START 3010 RIGHT SAMPLES EVENTS
EFIX R 3100 3349 250 480.0 540.0 800
END 4000 SAMPLES EVENTS
MSG 4001 !V IMGLOAD FILL b.png
"""

SMI_EVENTS = """[BeGaze]
Subject:\tAnn

Table Header for Fixations:
Event Type\tTrial\tNumber\tStart\tEnd\tDuration\tLocation X\tLocation Y\tPlane

UserEvent\t1\t1\t1000000\t# Message: my a.png
Fixation R\t1\t1\t1100000\t1500000\t400000\t600.5\t300.0\t-1
UserEvent\t1\t2\t1700000\t# Message: b.png
Fixation R\t1\t2\t1600000\t2000000\t400000\t900.0\t200.0\t-1
"""

SMI_SAMPLES = "## [iView]\n## Calibration Area:\t1920\t1080\n## Subject:\tAnn\n" + table(
    ["Time", "Type", "Trial", "L POR X [px]", "L POR Y [px]"],
    [[0, "MSG", 1, "# Message: a.png"]]
    + [
        [round(t * 1e6), "SMP", 1, *((0, 0) if 0.1 < t < 0.15 else (x, y))]
        for t, x, y in zip(*samples(50), strict=True)
    ],
    "\t",
)

PUPIL_CORE = table(
    ["world_timestamp", "fixation_id", "start_timestamp", "duration", "norm_pos_x", "norm_pos_y", "on_surf"],
    [
        [5.0, 1, 5.0, 200, 0.2, 0.9, True],
        [5.1, 1, 5.0, 200, 0.3, 0.9, True],
        [5.4, 2, 5.4, 100, 1.3, 0.5, False],
    ],
)

PUPIL_CLOUD = table(
    ["recording id", "timestamp [ns]", "gaze detected on surface"]
    + [f"gaze position on surface {axis} [normalized]" for axis in "xy"]
    + ["fixation id"],
    [
        ["r1", 1754690230000000000 + 10**8 * row, on, x, 0.25, number]
        for row, (on, x, number) in enumerate(
            [("true", 0.4, 7), ("true", 0.6, 7), ("true", 0.9, ""), ("false", 1.5, 8)]
        )
    ],
)

MOUSE = table(
    ["client timestamp", "button", "x", "y"],
    [
        [round(start + 0.016 * step, 3), "NoButton", x + 40 * (5 - step), y]
        for start, (x, y) in zip((0, 1.08, 4.16, 4.74), [*SPOTS, (0, 0)], strict=True)
        for step in range(6)
    ],
)

EXPORTS = {
    "tobii": tobii(rate=20),
    "gazepoint": GAZEPOINT,
    "eyelink": EYELINK,
    "smi-events": SMI_EVENTS,
    "smi-samples": SMI_SAMPLES,
    "pupil-core": PUPIL_CORE,
    "pupil-cloud": PUPIL_CLOUD,
    "mouse": MOUSE,
    "table": "image,x,y,duration\n007,0.5,0.25,0.3\n1.2.276.0,0.1,0.2,0.4\n",
}
