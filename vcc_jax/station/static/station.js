// A reader's way through the images.
//
// An image goes through the stages loading and reading (or paused) and, with a model, stored and review.
// The stage earlier shows a finished image again.

import { Answers } from "./answers.js";
import { connectDisplay, showDisplay } from "./display.js";
import { $, restFocus } from "./dom.js";
import { connectKeys } from "./keys.js";
import { ModelPanel } from "./model.js";
import { ConflictError, fetchImage, LeftStudyError, StaleError, UnusableImageError } from "./requests.js";
import { Session } from "./session.js";
import { Trace } from "./trace.js";
import { Viewer } from "./viewer.js";

const IDLE_MINUTES = 10;

const isIn = (...stages) => stages.includes(document.body.dataset.stage);
const isAnswering = () => isIn("reading", "review");
const isViewing = () => isIn("reading", "stored", "review", "earlier");
const imageCount = (count) => (count === 1 ? "1 image" : `${count} images`);

let session, answers, trace, model, idleTimer;
let isBusy = false;
let isSaving = false;
let upcoming = null;
let lookedAt = null; // The place in the history of the finished image that is on the screen.

const viewer = new Viewer($("view"), {
  onPoint(point, time) {
    if (isIn("reading")) trace.add(point, viewer.zoom, time);
  },
  onChange: () => showDisplay(viewer),
});

function enterStage(name) {
  if (name !== "earlier") lookedAt = null;
  const isPause = name === "paused" || isIn("paused");
  document.body.dataset.stage = name;
  if (!isPause) restFocus();
  showControls();
}

// The answer that the page shows as saved, and that Undo would take back.
function savedItem() {
  if (isIn("earlier")) return session.history[lookedAt];
  return session.current?.answer ? session.current : session.history.at(-1);
}

function showControls() {
  if (isIn("welcome")) return;
  $("who").textContent = session.reader;
  $("count").textContent = `${session.read} of ${session.total} read`;
  Object.assign($("progress"), { max: session.total, value: session.read });

  const saved = savedItem();
  $("saved").hidden = !saved;
  if (saved) {
    const final = saved.final ? `; after the model, ${answers.inWords(saved.final)}` : "";
    $("saved-answer").textContent = `Image ${saved.place}: ${answers.inWords(saved.answer)}${final}`;
    $("undo").hidden = saved.sawModel && !saved.final;
    $("back").hidden = (lookedAt ?? session.history.length) === 0;
  }

  const titles = { loading: isBusy ? "Confirm" : "Try again", stored: "Show the model", earlier: "Go on reading" };
  const title = isSaving ? "Saving…" : titles[document.body.dataset.stage];
  const isReady = !isBusy && (title !== undefined || (isAnswering() && answers.choice !== null));
  // A disabled button with the focus would swallow the keys.
  if (!isReady && document.activeElement === $("confirm")) restFocus();
  $("confirm").disabled = !isReady;
  $("confirm").firstChild.textContent = title ?? "Confirm";
  document.body.ariaBusy = isSaving;
}

// Sends a step for the current image, and shows that it is under way.
async function save(step, body) {
  isSaving = true;
  showControls();
  try {
    return await session.send(session.current, step, body);
  } finally {
    isSaving = false;
  }
}

function lookSoFar() {
  return { trace: trace.finish(viewer.zoom), look: trace.look, version: viewer.image.version };
}

function tell(message, className = "") {
  Object.assign($("error"), { textContent: message, className, hidden: false });
}

// Runs one step at a time, and shows why it failed.
async function attempt(step) {
  if (isBusy) return;
  isBusy = $("error").hidden = true;
  showControls();
  try {
    await step().catch(catchUp);
  } catch (error) {
    tell(error instanceof StaleError ? signOut(error) : error.message);
  }
  isBusy = false;
  showControls();
}

// After a conflict with another page, this one goes on from what is stored.
async function catchUp(error) {
  if (!(error instanceof ConflictError)) throw error;
  tell(error.message);
  leaveImage();
  await session.refresh();
  await showNext();
}

// Leaves a session that cannot go on, and returns what the reader must be told.
function signOut(error) {
  if (isIn("welcome")) return error.message;
  const loss = isAnswering() && answers.choice !== null ? " Your last answer was not saved." : "";
  session.end();
  showWelcome();
  if (!(error instanceof LeftStudyError)) return `${error.message}${loss} Start again to go on.`;
  session.forget();
  return `${error.message}${loss}`;
}

function showWelcome() {
  enterStage("welcome");
  $("reader").focus();
}

async function begin(reader) {
  session = await Session.begin(reader);
  localStorage.setItem("reader", session.reader);
  $("reader").value = session.reader;
  $("reader").blur();
  answers = new Answers(session, choose);
  upcoming = null;
  await showNext();
}

async function handOver() {
  leaveImage();
  session.end();
  localStorage.removeItem("reader");
  $("reader").value = "";
  showWelcome();
}

// Shows the first image of the queue that can be decoded.
async function showNext() {
  enterStage("loading");
  answers.ask("Your answer");
  for (;;) {
    if (!session.current) await session.refresh();
    if (!session.current) return showFarewell();
    const { key, place } = session.current;
    try {
      const ready = upcoming?.key === key && (await upcoming.image);
      return await showCurrent(ready || (await fetchImage(key)));
    } catch (error) {
      if (!(error instanceof UnusableImageError) || !isIn("loading")) throw error;
      session.passOver(session.unusable);
      tell(`Image ${place} cannot be shown and is passed over. The station's terminal says why.`, "notice");
    }
  }
}

async function showCurrent(image) {
  const [current, following] = session.queue;
  $("case").textContent = `Image ${current.place}`;
  viewer.show(image);
  const left = session.views.get(current.key);
  if (left?.version === image.version) viewer.view = left.view;
  // The next image's failure, if any, is shown when its turn comes.
  upcoming = following && { key: following.key, image: fetchImage(following.key).catch(() => null) };
  if (current.answer !== null) return showStored();
  const kept = session.drafts.get(current.key);
  const draft = kept?.version === image.version ? kept : {};
  trace = new Trace(session.maxEvents, draft.trace, draft.look);
  answers.ask("Your answer", { choice: draft.choice });
  enterStage("reading");
  notIdle();
}

// The reader can still undo their answer here, until they ask for the model.
async function showStored() {
  answers.ask("Your answer", { choice: session.current.answer });
  enterStage("stored");
  if (session.current.sawModel) await showModel();
}

async function showModel() {
  const { current } = session;
  const reply = await session.send(current, "model");
  Object.assign(current, { answer: reply.answer, sawModel: true });
  model = new ModelPanel(reply, answers, viewer);
  // Nothing is chosen, so that a second Enter does not pass for a considered answer.
  answers.ask("Your final answer", { earlier: current.answer });
  enterStage("review");
}

function showFarewell() {
  const [skipped, unusable] = [session.skipped.size, session.unusable.size];
  $("farewell").textContent = skipped ? `Done, with ${skipped} skipped` : unusable ? "Done" : "All images are read";
  $("unusable").textContent = unusable ? `${imageCount(unusable)} could not be shown.` : "";
  $("again").hidden = !skipped && !unusable;
  $("again").firstChild.textContent = skipped ? "Read the skipped images" : "Try again";
  enterStage("done");
}

function choose(name) {
  if (isBusy || name === undefined) return false;
  if (isIn("stored", "earlier")) tell("This answer is saved. Press U to undo it, and then answer again.", "notice");
  if (!isAnswering()) return false;
  answers.choose(name);
  showControls();
  return true;
}

function chooseByKey(name) {
  if (choose(name)) answers.focusAfter(name);
}

// Enter presses the button that has the focus. On the one chosen class, or on no button, it confirms.
function enter() {
  const button = document.activeElement.closest("button");
  const isChoice = !answers.isMultiLabel && button?.matches("#classes [aria-pressed=true]");
  if (button?.checkVisibility() && !isChoice) button.click();
  else attempt(confirm);
}

async function confirm() {
  if (isIn("loading", "earlier")) return showNext();
  if (isIn("stored")) return showModel();
  if (!isAnswering() || answers.choice === null) return;
  const [{ current }, label] = [session, answers.choice];
  if (isIn("review")) {
    await save("review", { label, shown: model.shown });
    current.final = label;
  } else {
    const { assisted, read, state } = await save("answer", { label, ...lookSoFar() });
    Object.assign(current, state);
    session.drafts.delete(current.key);
    const hasOtherPage = read !== session.read + 1;
    session.read = read;
    if (hasOtherPage) await session.refresh();
    if (assisted) return showStored();
  }
  if (session.current?.key === current.key) session.finish();
  await showNext();
}

// Keeps the unfinished reading, so that it goes on when its image is shown again.
function keepDraft() {
  if (!isIn("reading", "paused", "stored", "review")) return;
  const { key } = session.current;
  session.views.set(key, { version: viewer.image.version, view: viewer.view });
  if (isIn("reading", "paused")) session.drafts.set(key, { ...lookSoFar(), choice: answers.choice });
}

function leaveImage() {
  keepDraft();
  enterStage("loading");
}

async function undo() {
  const item = savedItem();
  if (!item) return;
  if (item.sawModel && !item.final) return tell("The model has been shown for that image, so your first answer stays.");
  keepDraft();
  await session.undo(item);
  await showNext();
  const [which, answer] = item.final ? ["final answer", item.final] : ["answer", item.answer];
  tell(`Your ${which} for image ${item.place} (${answers.inWords(answer)}) is undone. Answer again.`, "notice");
}

async function lookBack() {
  const place = (lookedAt ?? session.history.length) - 1;
  if (place < 0) return;
  const item = session.history[place];
  const image = await fetchImage(item.key);
  leaveImage();
  $("case").textContent = `Image ${item.place}`;
  viewer.show(image);
  answers.ask("Your saved answer", { choice: item.final ?? item.answer, earlier: item.final && item.answer });
  lookedAt = place;
  enterStage("earlier");
}

async function skip() {
  if (isIn("earlier")) return;
  if (session.current) {
    keepDraft();
    if (isIn("reading", "paused")) {
      // The station keeps the look, so that it also counts on another day.
      await save("skip", lookSoFar());
      session.drafts.set(session.current.key, { version: viewer.image.version, choice: answers.choice });
    }
    session.passOver(session.skipped);
  } else if (isIn("done")) {
    session.skipped.clear();
    session.unusable.clear();
  }
  await showNext();
}

function togglePause() {
  if (isIn("reading") && !isBusy) {
    viewer.forgetPointer();
    trace.pause(viewer.zoom);
    enterStage("paused");
  } else if (isIn("paused")) {
    trace.resume();
    enterStage("reading");
  }
}

function notIdle() {
  clearTimeout(idleTimer);
  idleTimer = setTimeout(() => isIn("reading") && togglePause(), IDLE_MINUTES * 60e3);
}

// Returns false if the work would be lost with the page.
function storeWork() {
  if (isIn("welcome")) return true;
  keepDraft();
  return session.store();
}

// By the id of its button: a key, and what both do.
const ACTIONS = {
  skip: ["s", () => attempt(skip)],
  undo: ["u", () => attempt(undo)],
  back: ["b", () => attempt(lookBack)],
  pause: ["p", togglePause],
  reset: ["r", () => viewer.reset()],
  whole: ["a", () => viewer.adjust((greys) => greys.showWholeRange())],
  invert: ["i", () => viewer.adjust((greys) => (greys.inverted = !greys.inverted))],
  "hand-over": ["h", () => isIn("done") && attempt(handOver)],
};
for (const [id, [, action]] of Object.entries(ACTIONS)) $(id).onclick = action;
$("confirm").onclick = () => attempt(confirm);
$("again").onclick = () => attempt(skip);
$("leave").onclick = () => attempt(handOver);
connectDisplay(viewer);
connectKeys({
  viewer,
  isViewing,
  isTyping: () => isIn("welcome"),
  onDigit: (place) => chooseByKey(answers.classes[place]),
  actions: {
    ...Object.fromEntries(Object.values(ACTIONS)),
    enter,
    n: () => chooseByKey(answers.noFinding),
    o: () => isIn("review") && model.nextOverlay(),
    escape: () => isIn("earlier") && attempt(showNext),
  },
});

for (const name of ["keydown", "pointermove", "wheel"]) addEventListener(name, notIdle);
addEventListener("blur", () => viewer.forgetPointer());
addEventListener("beforeunload", (event) => storeWork() || event.preventDefault());
// A browser may discard a hidden tab without another event.
document.addEventListener("visibilitychange", () => {
  if (document.hidden && isIn("reading")) togglePause();
  if (document.hidden) storeWork();
});
// A click must not leave the focus on a button such as Skip, which the next Enter would press again.
document.querySelector("aside").addEventListener("mousedown", (event) => {
  if (!event.target.closest("button")) return;
  event.preventDefault();
  restFocus();
});
// The second half of a double click would take the next step, such as showing the model or undoing another answer.
addEventListener(
  "click",
  (event) => event.detail > 1 && event.target.closest("button:not(#back, #invert)") && event.stopPropagation(),
  { capture: true },
);
$("welcome").onsubmit = (event) => {
  event.preventDefault();
  attempt(() => begin($("reader").value));
};

$("reader").value = localStorage.getItem("reader") ?? "";
if (Session.interrupted) attempt(() => begin(Session.interrupted));
