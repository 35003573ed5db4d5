const tables = new WeakMap();

function listenersOf(emitter, name) {
  if (!tables.has(emitter)) tables.set(emitter, new Map());
  const table = tables.get(emitter);
  if (!table.has(name)) table.set(name, []);
  return table.get(name);
}

function EventEmitter() {} // not a class: older code calls it on an object of its own

Object.assign(EventEmitter.prototype, {
  on(name, listener) {
    listenersOf(this, name).push(listener);
    return this;
  },
  once(name, listener) {
    const single = (...args) => (this.off(name, single), listener.apply(this, args));
    return this.on(name, Object.assign(single, { listener }));
  },
  off(name, listener) {
    const all = listenersOf(this, name);
    const at = all.findLastIndex((each) => each === listener || each.listener === listener);
    if (at >= 0) all.splice(at, 1);
    return this;
  },
  emit(name, ...args) {
    const all = [...listenersOf(this, name)];
    if (name === "error" && !all.length) throw args[0];
    for (const listener of all) listener.apply(this, args);
    return all.length > 0;
  },
  addListener(name, listener) {
    return this.on(name, listener);
  },
  removeListener(name, listener) {
    return this.off(name, listener);
  },
  removeAllListeners(name) {
    name === undefined ? tables.delete(this) : listenersOf(this, name).splice(0);
    return this;
  },
  listeners(name) {
    return listenersOf(this, name).map((each) => each.listener ?? each);
  },
  listenerCount(name) {
    return listenersOf(this, name).length;
  },
  setMaxListeners() {
    return this; // there is no limit to warn of
  },
});

const once = (emitter, name) =>
  new Promise((resolve) => emitter.once(name, (...args) => resolve(args)));
return Object.assign(EventEmitter, { EventEmitter, once });
