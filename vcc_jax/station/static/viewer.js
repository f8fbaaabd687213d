// The image with zoom, pan and window/level. Positions in the image are pixels from its top left corner.

import { clamp, Greys } from "./greys.js";

const PREVIEW_PIXELS = 1.5e6; // While the window is dragged, a larger image is drawn coarsely.
const MAX_ZOOM = 32;

function canvasOf(pixels) {
  const canvas = Object.assign(document.createElement("canvas"), { width: pixels.width, height: pixels.height });
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}

export class Viewer {
  image = null;
  greys = null;
  zoom = 1;
  left = 0;
  top = 0;
  #pointer = null;
  #drag = null;
  #rendered = null;
  #heat = null;
  #stays = [];
  #isDue = false;
  #isFitted = true;

  // onPoint gets where the reader points in the image, or null; onChange follows each drawing.
  constructor(canvas, { onPoint, onChange }) {
    Object.assign(this, { canvas, onPoint, onChange });
    canvas.addEventListener("pointermove", (event) => this.#move(event));
    canvas.addEventListener("pointerdown", (event) => this.#press(event));
    for (const name of ["pointerup", "pointercancel"]) canvas.addEventListener(name, () => this.#release());
    canvas.addEventListener("pointerleave", () => this.forgetPointer());
    canvas.addEventListener("contextmenu", (event) => event.preventDefault());
    canvas.addEventListener("dblclick", () => this.fit());
    canvas.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    new ResizeObserver(() => (this.#isFitted ? this.fit() : this.#moved())).observe(canvas);
  }

  show(image) {
    this.image = image;
    this.#pointer = null; // It rests where the last image left it, which says nothing about this one.
    this.overlay(null, []);
    this.reset();
  }

  // The zoom, pan and window, as plain values.
  get view() {
    const [{ zoom, left, top }, { window, level, inverted }] = [this, this.greys];
    return { zoom, left, top, isFitted: this.#isFitted, greys: { window, level, inverted } };
  }

  set view({ zoom, left, top, isFitted, greys }) {
    this.adjust((own) => Object.assign(own, greys));
    if (isFitted) return;
    Object.assign(this, { zoom, left, top });
    this.panBy(0, 0);
  }

  reset() {
    if (!this.image) return;
    this.greys = new Greys(this.image);
    this.#rendered = null;
    this.fit();
  }

  fit() {
    if (!this.image) return;
    const { clientWidth, clientHeight } = this.canvas;
    this.zoom = this.#fittingZoom();
    this.left = (clientWidth - this.zoom * this.image.width) / 2;
    this.top = (clientHeight - this.zoom * this.image.height) / 2;
    this.#isFitted = true;
    this.#moved();
  }

  zoomBy(factor) {
    const { x, y } = this.#pointer ?? { x: this.canvas.clientWidth / 2, y: this.canvas.clientHeight / 2 };
    const fitting = this.#fittingZoom();
    const zoom = clamp(this.zoom * factor, fitting / 2, Math.max(MAX_ZOOM, 2 * fitting));
    const growth = zoom / this.zoom - 1;
    this.zoom = zoom;
    this.panBy((this.left - x) * growth, (this.top - y) * growth);
  }

  panBy(across, down) {
    const kept = 40; // Screen pixels of the image that stay in view.
    this.left = clamp(this.left + across, kept - this.zoom * this.image.width, this.canvas.clientWidth - kept);
    this.top = clamp(this.top + down, kept - this.zoom * this.image.height, this.canvas.clientHeight - kept);
    this.#isFitted = false;
    this.#moved();
  }

  // `change` gets the image's Greys.
  adjust(change) {
    if (!this.image) return;
    change(this.greys);
    this.#rendered = null;
    this.#redraw();
  }

  // attention: rows of 0 to 255 over the whole image. stays: [x, y, seconds], with x and y as fractions.
  overlay(attention, stays) {
    this.#stays = stays;
    this.#heat = null;
    if (attention) {
      const pixels = new ImageData(attention[0].length, attention.length);
      attention.flat().forEach((value, i) => pixels.data.set([255, 70 + 0.6 * value, 20, 0.55 * value], 4 * i));
      this.#heat = canvasOf(pixels);
    }
    this.#redraw();
  }

  forgetPointer() {
    this.#pointer = null;
    this.#report();
  }

  #fittingZoom() {
    const { clientWidth, clientHeight } = this.canvas;
    return Math.min(Math.max(clientWidth, 1) / this.image.width, Math.max(clientHeight, 1) / this.image.height);
  }

  #locate(event) {
    const box = this.canvas.getBoundingClientRect();
    return { x: event.clientX - box.left, y: event.clientY - box.top };
  }

  #move(event) {
    const [before, now] = [this.#pointer, this.#locate(event)];
    this.#pointer = now;
    if (!this.#drag || !before) return this.#report(event.timeStamp);
    const [across, down] = [now.x - before.x, now.y - before.y];
    if (this.#drag === "pan") this.panBy(across, down);
    else this.adjust((greys) => greys.nudge(across / 250, down / 500));
  }

  #press(event) {
    this.#pointer = this.#locate(event);
    this.#drag = event.button === 2 || event.shiftKey ? "window" : "pan";
    this.canvas.setPointerCapture(event.pointerId);
    this.canvas.classList.add("dragging");
    this.#report();
  }

  #release() {
    if (this.#drag === "window") this.#rendered = null;
    this.#drag = null;
    this.canvas.classList.remove("dragging");
    this.#moved();
  }

  #wheel(event) {
    event.preventDefault();
    this.#pointer = this.#locate(event);
    const distance = event.deltaY * (event.deltaMode ? 33 : 1); // Some browsers count lines.
    this.zoomBy(Math.exp(-clamp(distance, -300, 300) / 500));
  }

  #moved() {
    this.#report();
    this.#redraw();
  }

  // A hand that drags is working the viewer, not pointing.
  #report(time) {
    const pointer = this.#drag ? null : this.#pointer;
    this.onPoint(pointer && [(pointer.x - this.left) / this.zoom, (pointer.y - this.top) / this.zoom], time);
  }

  #redraw() {
    if (this.#isDue) return;
    this.#isDue = true;
    requestAnimationFrame(() => {
      this.#isDue = false;
      if (this.image) this.#draw();
    });
  }

  #render() {
    const { width, height } = this.image;
    const stride = this.#drag === "window" ? Math.ceil(Math.sqrt((width * height) / PREVIEW_PIXELS)) : 1;
    return canvasOf(this.greys.render(stride));
  }

  #draw() {
    const { canvas } = this;
    canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
    canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
    const context = canvas.getContext("2d");
    const [width, height] = [this.zoom * this.image.width, this.zoom * this.image.height];
    context.scale(devicePixelRatio, devicePixelRatio);
    context.imageSmoothingQuality = "high";
    context.drawImage((this.#rendered ??= this.#render()), this.left, this.top, width, height);
    if (this.#heat) context.drawImage(this.#heat, this.left, this.top, width, height);
    Object.assign(context, { strokeStyle: "#5cb8e6", lineWidth: 1.5 });
    for (const [x, y, seconds] of this.#stays) {
      context.beginPath();
      context.arc(this.left + x * width, this.top + y * height, 16 * Math.sqrt(seconds), 0, 2 * Math.PI);
      context.stroke();
    }
    this.onChange();
  }
}
