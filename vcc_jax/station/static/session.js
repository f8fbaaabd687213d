// One reader's images: those to come, those that are finished, and the work that a reload must not lose.

import { post } from "./requests.js";

const READER = "station-reader";
const workOf = (reader) => `station-work ${reader}`;

// An item is {key, place, answer, final, sawModel}.
export class Session {
  queue = [];
  history = []; // From the first answer to the latest.
  skipped = new Set();
  unusable = new Set();
  drafts = new Map(); // By key: {version, trace, look, choice} of a reading that has begun.
  views = new Map(); // By key: {version, view}, the zoom and window with which the reader left an image.
  #hasRead = false; // Whether the station has stored anything of this reader's.

  // The reader of this tab before it was reloaded.
  static get interrupted() {
    return sessionStorage.getItem(READER);
  }

  static async begin(reader) {
    const reply = await post("session", { reader });
    const work = JSON.parse(sessionStorage.getItem(workOf(reply.reader))) ?? {};
    const session = new Session();
    session.skipped = new Set(work.skipped);
    session.drafts = new Map(work.drafts);
    session.views = new Map(work.views);
    session.#take(reply, work.current);
    sessionStorage.setItem(READER, session.reader);
    return session;
  }

  get current() {
    return this.queue[0];
  }

  // Only the station knows of images that were added, or answered on another page.
  async refresh() {
    this.#take(await this.#post("session"), this.current?.key);
  }

  async send(item, step, body) {
    const reply = await this.#post(`images/${item.key}/${step}`, body);
    this.#hasRead = true;
    return reply;
  }

  finish() {
    this.history.push(this.queue.shift());
  }

  passOver(reason) {
    reason.add(this.queue.shift().key);
  }

  // Takes back the answer after the model if there is one, and else the first.
  async undo(item) {
    const taken = { label: item.final ?? item.answer, isFinal: item.final !== null };
    ({ read: this.read } = await this.send(item, "undo", taken));
    const others = (items) => items.filter((other) => other.key !== item.key);
    this.history = others(this.history);
    this.queue = [{ ...item, answer: item.final ? item.answer : null, final: null }, ...others(this.queue)];
  }

  // Returns false if the browser has no room.
  store() {
    const { current, skipped, drafts, views } = this;
    const work = { current: current?.key, skipped: [...skipped], drafts: [...drafts], views: [...views] };
    try {
      sessionStorage.setItem(workOf(this.reader), JSON.stringify(work));
      return true;
    } catch {
      return false;
    }
  }

  end() {
    this.skipped.clear();
    this.store();
    sessionStorage.removeItem(READER);
  }

  forget() {
    sessionStorage.removeItem(workOf(this.reader));
  }

  // The station refuses a page of another study, and that of a reader who has been erased.
  #post(path, body) {
    return post(path, { reader: this.reader, study: this.study, hasRead: this.#hasRead, ...body });
  }

  #take({ queue, ...about }, currentKey) {
    Object.assign(this, about);
    this.#hasRead ||= this.read > 0;
    const left = new Set(queue.map((item) => item.key));
    const unanswered = new Set(queue.filter((item) => item.answer === null).map((item) => item.key));
    this.skipped = new Set([...this.skipped].filter((key) => left.has(key)));
    this.unusable = new Set([...this.unusable].filter((key) => left.has(key)));
    this.drafts = new Map([...this.drafts].filter(([key]) => unanswered.has(key)));
    this.views = new Map([...this.views].filter(([key]) => left.has(key)));
    const open = queue.filter((item) => !this.skipped.has(item.key) && !this.unusable.has(item.key));
    this.queue = [...open.filter((item) => item.key === currentKey), ...open.filter((item) => item.key !== currentKey)];
  }
}
