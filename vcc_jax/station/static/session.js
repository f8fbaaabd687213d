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
  drafts = new Map(); // By key: {version, trace, choice} of a reading that has begun.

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
    session.#take(reply, work.current);
    sessionStorage.setItem(READER, session.reader);
    return session;
  }

  get current() {
    return this.queue[0];
  }

  // Only the station knows of images that were added, or answered on another page.
  async refresh() {
    this.#take(await post("session", { reader: this.reader }), this.current?.key);
  }

  send(item, step, body) {
    return post(`images/${item.key}/${step}`, { reader: this.reader, ...body });
  }

  finish() {
    this.history.push(this.queue.shift());
  }

  passOver(reason) {
    const { key } = this.queue.shift();
    this.drafts.delete(key);
    reason.add(key);
  }

  async undo(item) {
    ({ read: this.read } = await this.send(item, "undo", { label: item.answer }));
    const others = (items) => items.filter((other) => other.key !== item.key);
    this.history = others(this.history);
    this.queue = [{ ...item, answer: null }, ...others(this.queue)];
  }

  // Returns false if the browser has no room.
  store() {
    const work = { current: this.current?.key, skipped: [...this.skipped], drafts: [...this.drafts] };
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

  #take({ queue, ...about }, currentKey) {
    Object.assign(this, about);
    const left = new Set(queue.map((item) => item.key));
    const unanswered = new Set(queue.filter((item) => item.answer === null).map((item) => item.key));
    this.skipped = new Set([...this.skipped].filter((key) => left.has(key)));
    this.unusable = new Set([...this.unusable].filter((key) => left.has(key)));
    this.drafts = new Map([...this.drafts].filter(([key]) => unanswered.has(key)));
    const open = queue.filter((item) => !this.skipped.has(item.key) && !this.unusable.has(item.key));
    this.queue = [...open.filter((item) => item.key === currentKey), ...open.filter((item) => item.key !== currentKey)];
  }
}
