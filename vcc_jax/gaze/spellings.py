"""How people and programs name the columns of gaze tables. Patterns are over a column's `bare_name`."""

import re

from vcc_jax.column_roles import bare_name

SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}

_TIME_UNIT = "(in)?([mnuμ]?s|m?secs?|(milli|micro)?seconds)?"
_SCALE = "(px|pix|pixels?|norm|normali[sz]ed)?"
_PLACE = "(pos|position|point|coord|coordinate)?"
_OF_FIXATION = "((current)?fix(ation)?|(gaze)?event)?"

# In positions, `#` stands for the axis.
GAZE = (
    f"(screen)?{_PLACE}#{_PLACE}{_SCALE}|(avg|average|mean)?(gaze|eye|por){_PLACE}#{_SCALE}"
    f"|#(gaze|eye){_PLACE}{_SCALE}"
)
FIXATION = f"(current)?fix(ation)?{_PLACE}#{_SCALE}|#fix(ation)?{_PLACE}{_SCALE}"
CURSOR = f"(mouse|cursor|pointer|client|page){_PLACE}#{_SCALE}|#(mouse|cursor){_PLACE}{_SCALE}"

START = f"{_OF_FIXATION}(start|onset|begin)(time(stamp)?)?{_TIME_UNIT}"
TIME = (
    START,
    f"(client|asc|date|recording)?time(stamp)?{_TIME_UNIT}",
    f"ts?{_TIME_UNIT}",
    f"(system|tet|gaze|sample|(eye)?tracker)time(stamp)?{_TIME_UNIT}",
)
END = f"{_OF_FIXATION}(end|stop)(time(stamp)?)?{_TIME_UNIT}"
DURATION = f"{_OF_FIXATION}(dur|duration|dwell)(time)?{_TIME_UNIT}"

_PICTURE = "(image|img|stimulus|stimuli|stim|media|picture)"
IMAGE = (f"{_PICTURE}(name|file|filename|path)?", f"({_PICTURE}|case|dicom)id", "file(name)?")
_LABEL = "(id|name|nr|no|num|number|code|label)?"
READER = (f"reader{_LABEL}", f"(participant|subject|subj|observer|radiologist|viewer){_LABEL}")

# Words within the names of columns that might be meant.
LIKE_DURATION = "dur|dwell"
LIKE_READER = "reader|particip|subj|observer|rater|annotator|^user|^radid"

_UNIT_APART = re.compile(
    r"[\[(_ ](?:in )?(s|secs?|seconds|ms|msec|milliseconds|[uμ]s|microseconds|ns)[\])]?$"
)
_UNIT_JOINED = re.compile(r"(?:time|stamp|duration|dur|dwell|start|onset|end)(?:in)?([mnuμ]s|m?secs?)$")


def on_axis(pattern: str, axis: str) -> str:
    return pattern.replace("#", axis)


def of_eye(eye: str) -> tuple[str, str]:
    """Positions of the "left" or "right" eye. Names with `gaze` come first: others can mean the eyeball."""
    words, side = "(gaze|eye|por|position|pos|point|ondisplayarea)*", f"({eye}|{eye[0]})"
    pattern = f"({words}{side}{words}#|{words}#{words}{side}){words}{_SCALE}"
    return f"(?=.*gaze){pattern}", pattern


def stated_seconds(name: str) -> float | None:
    """The length in seconds of the unit that ends a column's name, as in `duration [ms]`."""
    if not (match := _UNIT_APART.search(name.casefold().strip()) or _UNIT_JOINED.search(bare_name(name))):
        return None
    unit = match[1]
    if unit.startswith(("mic", "u", "μ")):
        return SECONDS["us"]
    return {"s": SECONDS["s"], "m": SECONDS["ms"], "n": SECONDS["ns"]}[unit[0]]
