// A reader's way through the images. Text from the data only ever enters the page as text.

import { Trace } from "./trace.js";
import { Viewer } from "./viewer.js";

const TITLES = { alone: "From the image alone", with_trace: "With your trace" };
const OVERLAYS = { none: "None", stays: "Your trace", alone: "Model", with_trace: "Model + trace" };
const PAN_STEP = 80;
const IDLE_MINUTES = 10;
const GONE = 410;

const $ = (id) => document.getElementById(id);
const stage = () => document.body.dataset.stage;
const isViewing = () => ["reading", "review"].includes(stage());

let session, trace, choice, model, overlay, idleTimer;
let skipped = new Set();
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

// The station now serves something other than what this page shows.
class StaleError extends Error {}

async function ask(path, body) {
  const options = body && {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ reader: session?.reader, ...body }),
  };
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new Error("The station does not answer. Start it again and repeat this step: the page keeps your work.");
  });
  if (!response.ok) {
    const message = (await response.json().catch(() => ({}))).error ?? response.statusText;
    throw response.status === GONE ? new StaleError(message) : new Error(message);
  }
  return body ? response.json() : response;
}

async function fetchImage(key) {
  const response = await ask(`images/${key}`);
  const [height, width, channels] = response.headers.get("X-Shape").split(",").map(Number);
  const bits = Number(response.headers.get("X-Bits"));
  const levels = new (bits === 8 ? Uint8Array : Uint16Array)(await response.arrayBuffer());
  return { levels, width, height, channels, white: 2 ** bits - 1, version: response.headers.get("X-Version") };
}

// Runs one step at a time, and shows why it failed.
async function attempt(step) {
  if (isBusy) return;
  isBusy = $("error").hidden = true;
  showChoice();
  try {
    await step();
  } catch (error) {
    const message = error instanceof StaleError ? signOut(error.message) : error.message;
    Object.assign($("error"), { textContent: message, hidden: false });
  }
  isBusy = false;
  showChoice();
}

// Leaves a session that cannot go on, and returns what the reader must be told.
function signOut(cause) {
  const loss = isViewing() && choice !== null ? " Your last answer was not saved." : "";
  document.body.dataset.stage = "welcome";
  $("reader").focus();
  return `${cause}${loss} Start again to go on.`;
}

async function begin(reader) {
  session = await ask("session", { reader });
  localStorage.setItem("reader", session.reader);
  skipped = new Set();
  upcoming = null;
  $("who").textContent = session.reader;
  await showNext();
}

// The station may have been started again with more images, so only it can say that none is left.
async function refillQueue() {
  session = await ask("session", {});
  const unread = session.queue.map((item) => item.key);
  skipped = new Set(unread.filter((key) => skipped.has(key)));
  session.queue = session.queue.filter((item) => !skipped.has(item.key));
}

async function showNext() {
  document.body.dataset.stage = "loading";
  choice = model = null;
  if (!session.queue.length) await refillQueue();
  const [current, following] = session.queue;
  const done = session.total - session.queue.length - skipped.size;
  $("count").textContent = `${done} of ${session.total} read`;
  Object.assign($("progress"), { max: session.total, value: done });
  if (!current) {
    $("farewell").textContent = skipped.size ? `Done, with ${skipped.size} skipped` : "All images are read";
    $("again").hidden = !skipped.size;
    document.body.dataset.stage = "done";
    return;
  }
  showQuestion("Your answer");
  const ready = upcoming?.key === current.key && (await upcoming.image);
  const image = ready || (await fetchImage(current.key));
  $("case").textContent = `Image ${current.place}`;
  viewer.show(image);
  // The next image's failure, if any, is shown when its turn comes.
  upcoming = following && { key: following.key, image: fetchImage(following.key).catch(() => null) };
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

// The focus goes with the choice, so that Enter then confirms it.
function choose(name) {
  if (!isViewing() || isBusy || name === undefined) return;
  choice = name;
  showChoice();
  $("classes").children[session.classes.indexOf(name)].focus();
}

// Enter presses the button that has the focus. On the chosen class, or on no button, it confirms.
function enter() {
  const button = document.activeElement.closest("aside button");
  if (button && !button.matches("#classes [aria-pressed=true]")) button.click();
  else attempt(confirm);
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
    const shown = Object.entries(model.opinions).map(([kind, { probabilities }]) => [kind, probabilities]);
    await ask(`images/${current.key}/review`, { label: choice, shown: Object.fromEntries(shown) });
  } else {
    const answer = { label: choice, trace: trace.finish(viewer.zoom), version: viewer.image.version };
    const { assisted } = await ask(`images/${current.key}/answer`, answer);
    current.answer = choice;
    if (assisted) return showModel();
  }
  session.queue.shift();
  await showNext();
}

async function showModel() {
  const [current] = session.queue;
  model = await ask(`images/${current.key}/model`, {});
  const cards = Object.keys(TITLES).filter((key) => key in model.opinions).map(opinionCard);
  $("opinions").replaceChildren(...cards);
  $("objection").textContent = model.objection ?? "";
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
  if (session.queue.length) skipped.add(session.queue.shift().key);
  await showNext();
}

const ACTIONS = {
  confirm: () => attempt(confirm),
  skip: () => attempt(skip),
  pause: togglePause,
  reset: () => viewer.reset(),
  invert: () => viewer.setWindow(viewer.window, viewer.level, !viewer.inverted),
};
const KEYS = { enter, s: ACTIONS.skip, p: togglePause, r: ACTIONS.reset, i: ACTIONS.invert, o: nextOverlay };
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
// A click must not leave the focus on a button such as Skip, which the next Enter would press again.
document.querySelector("aside").addEventListener("mousedown", (event) => {
  if (!event.target.closest("button")) return;
  event.preventDefault();
  document.activeElement.blur();
});
for (const id of ["window", "level"]) $(id).oninput = () => viewer.setWindow($("window").value, $("level").value);
$("again").onclick = () => attempt(() => begin(session.reader));
$("reader").value = localStorage.getItem("reader") ?? "";
$("welcome").onsubmit = (event) => {
  event.preventDefault();
  attempt(() => begin($("reader").value));
};
