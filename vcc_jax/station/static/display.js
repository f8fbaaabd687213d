// The controls for window and level, and the line under the image.

import { $, restFocus } from "./dom.js";

const DELIBERATE_MOVE = 40; // Screen pixels: more than a nudge of the mouse while typing.

export function showDisplay({ image, zoom, greys }) {
  const { window, level, scale } = greys;
  const digits = scale.step ? 0 : Math.min(20, Math.max(0, 3 - Math.floor(Math.log10(greys.widest))));
  const short = (value) => Number(value.toFixed(digits));
  const unit = scale.unit === "%" ? "%" : ` ${scale.unit}`.trimEnd();
  $("status").textContent =
    `${image.width} × ${image.height}   Zoom ${Math.round(100 * zoom)}%   ` +
    `W ${short(window)}${unit}   L ${short(level)}${unit}`;
  $("unit").textContent = scale.unit && `, in ${scale.unit}`;
  Object.assign($("window"), { min: greys.narrowest, max: greys.widest, value: window });
  Object.assign($("level"), { min: greys.lowest, max: greys.highest, value: level });
  for (const [id, value] of [["window-number", window], ["level-number", level]]) {
    if (document.activeElement !== $(id)) $(id).value = short(value); // Not while the reader types.
  }
  $("invert").ariaPressed = greys.inverted;
}

export function connectDisplay(viewer) {
  const setters = {
    window: (value) => viewer.adjust((greys) => greys.set(value, greys.level)),
    level: (value) => viewer.adjust((greys) => greys.set(greys.window, value)),
  };
  for (const [id, set] of Object.entries(setters)) {
    for (const input of [$(id), $(`${id}-number`)]) {
      input.oninput = () => Number.isFinite(input.valueAsNumber) && set(input.valueAsNumber);
    }
    $(`${id}-number`).onblur = () => viewer.image && showDisplay(viewer);
  }

  // Once the pointer is at work on the image again, digits are answers and not part of a number.
  let moved = 0;
  for (const name of ["focusin", "input"]) addEventListener(name, () => (moved = 0));
  viewer.canvas.addEventListener("pointermove", (event) => {
    moved += Math.hypot(event.movementX, event.movementY);
    if (moved > DELIBERATE_MOVE && document.activeElement.type === "number") restFocus();
  });
}
