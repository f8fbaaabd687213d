// A reader's way through the images. Text from the data only ever enters the page as text.

import { Trace } from "./trace.js";
import { Viewer } from "./viewer.js";

const TITLES = { alone: "From the image alone", with_trace: "With your trace" };
const OVERLAYS = { none: "None", stays: "Your trace", alone: "Model", with_trace: "Model + trace" };
const PAN_STEP = 80;
const IDLE_MINUTES = 10;

const $ = (id) => document.getElementById(id);
const stage = () => document.body.dataset.stage;
const isViewing = () => ["reading", "review"].includes(stage());

let session, trace, choice, model, overlay, idleTimer;
let skipped = 0;
let isBusy = false;
let upcoming = null;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const viewer = new Viewer($("view"), {
  onPoint(point, time) {
    if (stage() === "reading") trace.add(point, viewer.zoom, time);
  },
  onChange() {
    const { image, zoom, window, level, inverted } = viewer;
    const percent = (value) => `${Math.round(100 * value)}%`;
    $("status").textContent =
      `${image.width} × ${image.height}   Zoom ${percent(zoom)}   W ${percent(window)}   L ${percent(level)}`;
    $("window").value = window;
    $("level").value = level;
    $("invert").ariaPressed = inverted;
  },
});

async function ask(path, body) {
  const options = body && {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ reader: session?.reader, ...body }),
  };
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new Error("The station does not answer. Start it again and repeat this step: the page keeps your work.");
  });
  if (!response.ok) throw new Error((await response.json().catch(() => ({}))).error ?? response.statusText);
  return body ? response.json() : response;
}

async function fetchImage(number) {
  const response = await ask(`images/${number}`);
  const [height, width, channels] = response.headers.get("X-Shape").split(",").map(Number);
  const bits = Number(response.headers.get("X-Bits"));
  const levels = new (bits === 8 ? Uint8Array : Uint16Array)(await response.arrayBuffer());
  return { levels, width, height, channels, white: 2 ** bits - 1 };
}

// Runs one step at a time, and shows why it failed.
async function attempt(step) {
  if (isBusy) return;
  isBusy = $("error").hidden = true;
  showChoice();
  try {
    await step();
  } catch (error) {
    Object.assign($("error"), { textContent: error.message, hidden: false });
  }
  isBusy = false;
  showChoice();
}

async function begin(reader) {
  session = await ask("session", { reader });
  localStorage.setItem("reader", session.reader);
  skipped = 0;
  $("who").textContent = session.reader;
  await showNext();
}

async function showNext() {
  const [current, following] = session.queue;
  const done = session.total - session.queue.length - skipped;
  $("count").textContent = `${done} of ${session.total} read`;
  Object.assign($("progress"), { max: session.total, value: done });
  choice = model = null;
  if (!current) {
    $("farewell").textContent = skipped ? `Done, with ${skipped} skipped` : "All images are read";
    $("again").hidden = !skipped;
    document.body.dataset.stage = "done";
    return;
  }
  document.body.dataset.stage = "loading";
  showQuestion("Your answer");
  const ready = upcoming?.number === current.number && (await upcoming.image);
  const image = ready || (await fetchImage(current.number));
  $("case").textContent = current.id;
  viewer.show(image);
  // The next image's failure, if any, is shown when its turn comes.
  upcoming = following && { number: following.number, image: fetchImage(following.number).catch(() => null) };
  if (current.answer !== null) return showModel();
  trace = new Trace(session.maxEvents);
  document.body.dataset.stage = "reading";
  notIdle();
}

function showQuestion(title, earlier = null) {
  $("question").textContent = title;
  $("classes").replaceChildren(
    ...session.classes.map((name, i) =>
      element(
        "button",
        { onclick: () => choose(name) },
        i < 10 ? element("kbd", {}, `${(i + 1) % 10}`) : "",
        element("span", {}, name),
        name === earlier ? element("small", {}, "your first answer") : "",
      ),
    ),
  );
  showChoice();
}

function choose(name) {
  if (isViewing() && !isBusy && name !== undefined) choice = name;
  showChoice();
}

function showChoice() {
  [...$("classes").children].forEach((button, i) => (button.ariaPressed = session.classes[i] === choice));
  $("confirm").disabled = isBusy || (stage() !== "loading" && (choice === null || !isViewing()));
  $("confirm").firstChild.textContent = stage() === "loading" && !isBusy ? "Try again" : "Confirm";
}

async function confirm() {
  const [current] = session.queue;
  if (stage() === "loading") return showNext();
  if (choice === null || !isViewing()) return;
  if (stage() === "review") {
    await ask(`images/${current.number}/review`, { label: choice });
  } else {
    await ask(`images/${current.number}/answer`, { label: choice, trace: trace.finish(viewer.zoom) });
    current.answer = choice;
    if (session.assisted) return showModel();
  }
  session.queue.shift();
  await showNext();
}

async function showModel() {
  const [current] = session.queue;
  model = await ask(`images/${current.number}/model`, {});
  const cards = Object.keys(TITLES).filter((key) => key in model.opinions).map(opinionCard);
  const hint = model.stays.length ? "" : "Your pointer did not stay on the image, so there is no trace to add.";
  $("opinions").replaceChildren(...cards, hint && element("p", { className: "hint" }, hint));
  const offered = Object.keys(OVERLAYS).filter(
    (key) => key === "none" || (key === "stays" ? model.stays.length : model.opinions[key]?.attention),
  );
  $("overlays").replaceChildren(
    ...offered.map((key) => element("button", { value: key, onclick: () => showOverlay(key) }, OVERLAYS[key])),
  );
  showOverlay(offered.includes("alone") ? "alone" : offered.at(-1));
  choice = null; // A second Enter must not pass for a considered answer.
  document.body.dataset.stage = "review";
  showQuestion("Your final answer", current.answer);
}

// Rounding must not make the model look certain.
const chance = (value) => (value > 0.99 ? ">99%" : value < 0.01 ? "<1%" : `${Math.round(100 * value)}%`);

function opinionCard(key) {
  const { probabilities } = model.opinions[key];
  const ranked = session.classes.toSorted((a, b) => probabilities[b] - probabilities[a]).slice(0, 4);
  const rows = session.classes.filter((name) => ranked.includes(name)).flatMap((name) => [
    element(
      "div",
      { className: name === ranked[0] ? "row first" : "row" },
      element("span", {}, name),
      element("span", {}, chance(probabilities[name])),
    ),
    element("progress", { value: probabilities[name] }),
  ]);
  return element("div", { className: "opinion" }, element("h3", {}, TITLES[key]), ...rows);
}

function showOverlay(key) {
  overlay = key;
  for (const button of $("overlays").children) button.ariaPressed = button.value === key;
  viewer.overlay(model.opinions[key]?.attention, ["stays", "with_trace"].includes(key) ? model.stays : []);
}

function nextOverlay() {
  const keys = [...$("overlays").children].map((button) => button.value);
  if (stage() === "review") showOverlay(keys[(keys.indexOf(overlay) + 1) % keys.length]);
}

function togglePause() {
  if (stage() === "reading" && !isBusy) {
    viewer.forgetPointer();
    trace.pause(viewer.zoom);
    document.body.dataset.stage = "paused";
  } else if (stage() === "paused") {
    trace.resume();
    document.body.dataset.stage = "reading";
  }
  showChoice();
}

function notIdle() {
  clearTimeout(idleTimer);
  idleTimer = setTimeout(() => stage() === "reading" && togglePause(), IDLE_MINUTES * 60e3);
}

async function skip() {
  session.queue.shift();
  skipped += 1;
  await showNext();
}

const ACTIONS = {
  confirm: () => attempt(confirm),
  skip: () => attempt(skip),
  pause: togglePause,
  reset: () => viewer.reset(),
  invert: () => viewer.setWindow(viewer.window, viewer.level, !viewer.inverted),
};
const KEYS = { enter: ACTIONS.confirm, s: ACTIONS.skip, p: togglePause, r: ACTIONS.reset, i: ACTIONS.invert, o: nextOverlay };
const REPEATING_KEYS = {
  "+": () => viewer.zoomBy(1.25),
  "=": () => viewer.zoomBy(1.25),
  "-": () => viewer.zoomBy(0.8),
  arrowleft: () => viewer.panBy(PAN_STEP, 0),
  arrowright: () => viewer.panBy(-PAN_STEP, 0),
  arrowup: () => viewer.panBy(0, PAN_STEP),
  arrowdown: () => viewer.panBy(0, -PAN_STEP),
};

addEventListener("keydown", (event) => {
  if (["welcome", "done"].includes(stage()) || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  // By position, since some keyboards need Shift for their digits.
  const digit = /^\d$/.exec(key) ?? (key in REPEATING_KEYS ? null : /(?<=^Digit)\d$/.exec(event.code));
  const action = digit ? () => choose(session.classes[(Number(digit[0]) + 9) % 10]) : KEYS[key];
  if (!action && !(key in REPEATING_KEYS && isViewing())) return;
  event.preventDefault();
  if (!action) REPEATING_KEYS[key]();
  else if (!event.repeat) action();
});
for (const name of ["keydown", "pointermove", "wheel"]) addEventListener(name, notIdle);
addEventListener("blur", () => viewer.forgetPointer());
document.addEventListener("visibilitychange", () => document.hidden && stage() === "reading" && togglePause());

for (const [id, action] of Object.entries(ACTIONS)) $(id).onclick = action;
for (const id of ["window", "level"]) $(id).oninput = () => viewer.setWindow($("window").value, $("level").value);
$("again").onclick = () => attempt(() => begin(session.reader));
$("reader").value = localStorage.getItem("reader") ?? "";
$("welcome").onsubmit = (event) => {
  event.preventDefault();
  attempt(() => begin($("reader").value));
};
