// Timers, in a binary heap by when they are due.
const LONGEST = 2 ** 31 - 1;
const heap = [];
const live = new Map();
let referenced = 0;
let count = 0;

const before = (a, b) => (a.due - b.due || a.order - b.order) < 0;

function push(entry) {
  let at = heap.length;
  for (; at && before(entry, heap[(at - 1) >> 1]); at = (at - 1) >> 1)
    heap[at] = heap[(at - 1) >> 1];
  heap[at] = entry;
}

function pop() {
  const [first, last] = [heap[0], heap.pop()];
  let at = 0;
  for (let child = 1; child < heap.length; at = child, child = 2 * at + 1) {
    if (child + 1 < heap.length && before(heap[child + 1], heap[child])) child++;
    if (!before(heap[child], last)) break;
    heap[at] = heap[child];
  }
  if (heap.length) heap[at] = last;
  return first;
}

class Timeout {
  #id = ++count;
  #holds = true;
  #entry = null;
  #task;
  #delay;
  #repeats;

  constructor(task, delay, args, repeats) {
    if (typeof task !== "function")
      throw new TypeError('The "callback" argument must be of type function');
    this.#task = () => task.apply(this, args);
    this.#delay = delay;
    this.#repeats = repeats;
    this.refresh();
  }

  refresh() {
    this.close();
    const run = () => (this.#repeats ? this.refresh() : this.close(), this.#task());
    push((this.#entry = { due: performance.now() + this.#delay, order: ++count, run }));
    live.set(this.#id, this);
    referenced += this.#holds;
    return this;
  }

  close() {
    if (live.delete(this.#id)) {
      referenced -= this.#holds;
      this.#entry.run = null;
    }
    return this;
  }

  #hold(holds) {
    if (live.has(this.#id)) referenced += holds - this.#holds;
    this.#holds = holds;
    return this;
  }

  ref = () => this.#hold(true);
  unref = () => this.#hold(false);
  hasRef = () => this.#holds;
  [Symbol.toPrimitive] = () => this.#id;
}

loop.timers = {
  pending: () => referenced > 0,
  delay() {
    while (heap.length && !heap[0].run) pop();
    return heap.length ? Math.max(0, Math.ceil(heap[0].due - performance.now())) : -1;
  },
  runNext: () => pop().run(),
};

const clamp = (delay) => (delay >= 1 && delay <= LONGEST ? Math.trunc(delay) : 1);
const setTimeout = (task, delay, ...args) => new Timeout(task, clamp(delay), args, false);
const setInterval = (task, delay, ...args) => new Timeout(task, clamp(delay), args, true);
const setImmediate = (task, ...args) => new Timeout(task, 0, args, false);
const clear = (timer) => void live.get(Number(timer))?.close();

const promises = {
  setTimeout: (delay, value) => new Promise((resolve) => setTimeout(resolve, delay, value)),
  setImmediate: (value) => new Promise((resolve) => setImmediate(resolve, value)),
};
setTimeout[Symbol.for("nodejs.util.promisify.custom")] = promises.setTimeout;

return {
  setTimeout,
  setInterval,
  setImmediate,
  clearTimeout: clear,
  clearInterval: clear,
  clearImmediate: clear,
  promises,
};
