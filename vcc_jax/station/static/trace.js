// The pointer's path over one image: [seconds, x, y, zoom] for each change, with x and y null while it is away.

const SHORTEST_STEP = 0.004; // Seconds. Gaming mice report far more often than is of use.
const round = (value, digits) => Number(value.toFixed(digits));

export class Trace {
  #events;
  #start;
  #pausedAt = null;

  // It goes on from the `earlier` events, which `finish` gave. By `look`, the station knows a trace that is sent twice.
  constructor(maxEvents, earlier = [], look = Math.random().toString(36).slice(2)) {
    Object.assign(this, { maxEvents, look });
    this.#events = [...earlier];
    this.#start = performance.now() - 1000 * (earlier.at(-1)?.[0] ?? 0);
  }

  add(point, zoom, now = performance.now()) {
    const [earlier, last] = [this.#events.at(-2), this.#events.at(-1)];
    if (this.#pausedAt !== null || (!point && (!last || last[1] === null))) return;
    const time = Math.max(round((now - this.#start) / 1000, 4), last?.[0] ?? 0);
    if (earlier && last[1] !== null && time - earlier[0] < SHORTEST_STEP) this.#events.pop();
    this.#events.push([time, point && round(point[0], 2), point && round(point[1], 2), round(zoom, 4)]);
    if (this.#events.length >= this.maxEvents - 1) {
      this.#events = this.#events.filter((event, i) => i % 2 === 0 || event[1] === null);
    }
  }

  // The clock stands while paused, so that a reading's time is time spent with the image.
  pause(zoom) {
    this.add(null, zoom);
    this.#pausedAt ??= performance.now();
  }

  resume() {
    if (this.#pausedAt !== null) this.#start += performance.now() - this.#pausedAt;
    this.#pausedAt = null;
  }

  // The last event closes the last stay, and gives the reading's length.
  finish(zoom) {
    const seconds = round(((this.#pausedAt ?? performance.now()) - this.#start) / 1000, 4);
    return [...this.#events, [Math.max(seconds, this.#events.at(-1)?.[0] ?? 0), null, null, round(zoom, 4)]];
  }
}
